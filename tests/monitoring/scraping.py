"""Reading an agent's metrics as Prometheus would."""

from http.client import HTTPResponse

from prometheus_client.parser import text_string_to_metric_families

PORT = 9755


def get(sock, address, token=None):
    """The status and the body. The socket says where the request comes from."""
    authorization = f"Authorization: Bearer {token}\r\n" if token else ""
    with sock:
        sock.connect((address, PORT))
        sock.sendall(f"GET /metrics HTTP/1.1\r\nHost: agent\r\n{authorization}\r\n".encode())
        with HTTPResponse(sock) as response:
            response.begin()
            return response.status, response.read().decode()


class Page:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def series(self, name, **labels):
        return [each for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def total(self, name, **labels):
        return sum(each.value for each in self.series(name, **labels))
