"""Listing again after a watch has lost its place. The real server's part is tested in tests/cluster."""

import json

import pytest
import trio

from watchword.kube.api import ApiError
from watchword.kube.resources import CONFIG_MAPS
from watchword.kube.watch import Watch


class Server:
    """Answers from a script. Each watch has lost its place, until the script has run out."""

    def __init__(self, *answers):
        self._answers = list(answers)

    async def read(self, path, **query):
        if isinstance(answer := self._answers.pop(0), ApiError):
            raise answer
        return answer

    async def stream(self, path, take, patience, **query):
        if not self._answers:
            await trio.sleep_forever()
        raise ApiError("too old", 410)


def page(more="", **values):
    items = [{"metadata": {"name": name}, "data": value} for name, value in values.items()]
    return json.dumps({"metadata": {"resourceVersion": "1", "continue": more}, "items": items}).encode()


@pytest.mark.parametrize(("news_only", "repeated"), [(True, {}), (False, {"same": 1})])
async def test_a_listing_is_reported_whole_or_not_at_all(autojump_clock, news_only, repeated):
    second_start = page("more", same=1, edited=2)
    server = Server(page(same=1, edited=1, gone=1), second_start, ApiError("broken"), second_start, page(new=1))
    reports = []
    with trio.move_on_after(60):
        await Watch(server, CONFIG_MAPS, lambda each: each["data"], reports.append, news_only=news_only).run()
    assert [{ref.name: value for ref, value in report.items()} for report in reports] == [
        {"same": 1, "edited": 1, "gone": 1},
        {"edited": 2, "gone": None, "new": 1, **repeated},
    ]
