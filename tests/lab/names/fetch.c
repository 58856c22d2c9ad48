/* A client that uses its C library's resolver.
 *
 * For each name on its input it connects at once to port 8080 of every address, and reads the server's greeting. It
 * prints a line with ADDRESS=OUTCOME for each. An outcome is "ok", "refused" or "failed".
 */
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

static const char *fetch(const struct addrinfo *server) {
    struct timeval patience = {.tv_sec = 5};
    const char *outcome = "failed";
    char greeting;
    int sock = socket(server->ai_family, SOCK_STREAM, 0);
    setsockopt(sock, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(sock, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    if (connect(sock, server->ai_addr, server->ai_addrlen) != 0) {
        if (errno == ECONNREFUSED) outcome = "refused";
    } else if (read(sock, &greeting, 1) == 1) {
        outcome = "ok";
    }
    close(sock);
    return outcome;
}

int main(void) {
    char name[256], address[64];
    while (scanf("%255s", name) == 1) {
        struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *servers;
        if (getaddrinfo(name, "8080", &hints, &servers) == 0) {
            for (struct addrinfo *server = servers; server; server = server->ai_next) {
                const char *outcome = fetch(server);
                getnameinfo(server->ai_addr, server->ai_addrlen, address, sizeof address, NULL, 0, NI_NUMERICHOST);
                printf("%s=%s ", address, outcome);
            }
            freeaddrinfo(servers);
        }
        puts("");
        fflush(stdout);
    }
    return 0;
}
