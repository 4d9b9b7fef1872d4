/* Keeps N Chat Completions calls under way against 127.0.0.1, and prints how late their tokens came.
 * It is C so that one core of it outruns one core of any server under test.
 *
 *   load PORT REQUESTS CONNECTIONS SECONDS GAP_MS [HANG_UP_PERCENT]
 *
 * REQUESTS has one body a line. REQUESTS.sums, if present, has the checksum of each reply's text.
 * Token i is the i-th non-empty "content" string, and is due i * GAP_MS after the request's last write began.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define RAMP_MS 2000.0 /* connections open over this time, which is not measured */
#define SLOTS_PER_MS 20
#define SLOTS (60000 * SLOTS_PER_MS)
#define WIRE_BYTES (1 << 17)

struct histogram { long total, slot[SLOTS]; };
struct request { char *wire; int length; uint32_t sum; };
enum stage { HEAD, CHUNK_SIZE, CHUNK, LAST_LINE, PLAIN };

struct client {
    int socket, sent, waits_to_write, held, line_length;
    const struct request *request;
    enum stage stage;
    long remaining, token, leave_after, measured;
    uint32_t sum;
    double asked, lateness;
    char *wire, *line; /* bytes not yet parsed; the body's unfinished line */
};

static struct histogram all_tokens, first_tokens;
static struct request *requests;
static int request_count, has_sums, hang_up_percent, events;
static long turn, replies, failures, wrong, hang_ups;
static double gap_ms, counting_from, earliest, latest;
static struct sockaddr_in server;

static double clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000.0 + now.tv_nsec * 1e-6;
}

static void note(struct histogram *h, double ms) {
    h->slot[ms <= 0 ? 0 : ms * SLOTS_PER_MS >= SLOTS ? SLOTS - 1 : (long)(ms * SLOTS_PER_MS)]++;
    h->total++;
}

static double percentile(const struct histogram *h, int percent) {
    long index = 0;
    for (long above = h->total * (100 - percent) / 100, below = h->slot[0]; h->total - below > above;)
        below += h->slot[++index];
    return h->total ? (double)index / SLOTS_PER_MS : -1;
}

static void drop(struct client *c, long *counter) {
    ++*counter;
    close(c->socket);
    c->socket = -1;
}

static void write_request(struct client *c) {
    c->asked = clock_ms();
    ssize_t done = send(c->socket, c->request->wire + c->sent, c->request->length - c->sent, MSG_NOSIGNAL);
    if (done < 0 && errno != EAGAIN) return drop(c, &failures);
    c->sent += done > 0 ? done : 0;
    if (c->waits_to_write == (c->sent < c->request->length)) return;
    c->waits_to_write = !c->waits_to_write;
    epoll_ctl(events, EPOLL_CTL_MOD, c->socket, &(struct epoll_event){EPOLLIN | c->waits_to_write * EPOLLOUT, {c}});
}

static void ask(struct client *c) {
    c->request = requests + turn++ % request_count;
    c->stage = HEAD;
    c->sent = c->held = c->line_length = c->token = c->sum = 0;
    c->leave_after = rand() % 100 < hang_up_percent ? 1 + rand() % 50 : 0;
    write_request(c);
}

static void dial(struct client *c) {
    int on = 1;
    c->socket = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    c->waits_to_write = 0;
    setsockopt(c->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (connect(c->socket, (void *)&server, sizeof server) < 0 && errno != EINPROGRESS) return drop(c, &failures);
    epoll_ctl(events, EPOLL_CTL_ADD, c->socket, &(struct epoll_event){EPOLLIN, {c}});
    ask(c);
}

/* The workload's text needs no escapes, so a string ends at the next quote. */
static void read_line(struct client *c, double now) {
    c->line[c->line_length] = 0;
    c->line_length = 0;
    char *text = strstr(c->line, "\"content\":");
    if (!text) return;
    text += strlen("\"content\":");
    text += *text == ' ';
    if (*text++ != '"' || *text == '"') return;
    for (; *text && *text != '"'; text++) c->sum = c->sum * 31 + (unsigned char)*text;
    double late = now - (c->asked + c->token * gap_ms);
    if (late < earliest) earliest = late;
    if (now >= counting_from) {
        note(&all_tokens, late);
        if (c->token == 0) note(&first_tokens, late);
        if (late > latest) latest = late;
        c->lateness += late;
        c->measured++;
    }
    c->token++;
}

static void read_body(struct client *c, const char *data, long length, double now) {
    for (const char *end = data + length, *stop; data < end; data = stop + 1) {
        if (!(stop = memchr(data, '\n', end - data))) stop = end;
        if (c->line_length + (stop - data) >= WIRE_BYTES) exit((fputs("a line is too long\n", stderr), 1));
        memcpy(c->line + c->line_length, data, stop - data);
        c->line_length += stop - data;
        if (stop < end) read_line(c, now);
    }
}

/* 1 when the reply is whole, -1 when it failed, 0 when more must come. */
static int parse(struct client *c, double now) {
    char *at = c->wire, *end = at + c->held, *mark;
    for (;;) {
        if (c->stage == CHUNK || c->stage == PLAIN) {
            long taken = end - at < c->remaining ? end - at : c->remaining;
            long framing = c->stage == CHUNK ? 2 - (c->remaining - taken) : 0; /* a chunk's closing CRLF */
            if (framing < taken) read_body(c, at, framing > 0 ? taken - framing : taken, now);
            at += taken;
            if ((c->remaining -= taken)) break;
            if (c->stage == PLAIN) return read_line(c, now), 1;
            c->stage = CHUNK_SIZE;
        } else if (c->stage == HEAD) {
            if (!(mark = memmem(at, end - at, "\r\n\r\n", 4))) break;
            *mark = 0;
            if (!strstr(at, "HTTP/1.1 200")) return -1;
            char *length = strcasestr(at, "\ncontent-length:");
            c->stage = length ? PLAIN : CHUNK_SIZE;
            c->remaining = length ? strtol(strchr(length, ':') + 1, NULL, 10) : 0;
            at = mark + 4;
        } else {
            if (!(mark = memchr(at, '\n', end - at))) break;
            if (c->stage == LAST_LINE) return read_line(c, now), 1;
            c->remaining = strtol(at, NULL, 16) + 2;
            c->stage = c->remaining > 2 ? CHUNK : LAST_LINE;
            at = mark + 1;
        }
    }
    memmove(c->wire, at, c->held = end - at);
    return 0;
}

static void on_readable(struct client *c) {
    ssize_t got = recv(c->socket, c->wire + c->held, WIRE_BYTES - c->held, 0);
    if (got < 0 && errno == EAGAIN) return;
    double now = clock_ms();
    c->held += got;
    int state = got > 0 ? parse(c, now) : -1;
    if (state < 0) {
        drop(c, &failures);
    } else if (state > 0) {
        wrong += c->token == 0 || (has_sums && c->sum != c->request->sum);
        replies += now >= counting_from;
        ask(c);
    } else if (c->leave_after && c->token >= c->leave_after) {
        drop(c, &hang_ups);
        dial(c);
    }
}

static void read_requests(const char *path) {
    char *body = NULL, sums_path[4096];
    size_t room = 0;
    snprintf(sums_path, sizeof sums_path, "%s.sums", path);
    FILE *bodies = fopen(path, "r"), *sums = fopen(sums_path, "r");
    has_sums = sums != NULL;
    for (ssize_t length; bodies && (length = getline(&body, &room, bodies)) > 0; request_count++) {
        struct request *added = (requests = reallocarray(requests, request_count + 1, sizeof *added)) + request_count;
        added->length = asprintf(&added->wire, "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
                                 "content-length: %zd\r\ncontent-type: application/json\r\n\r\n%s", length, body);
        if (sums && fscanf(sums, "%u", &added->sum) != 1) exit((fprintf(stderr, "%s is short\n", sums_path), 1));
    }
    if (!request_count) exit((fprintf(stderr, "no request in %s\n", path), 1));
}

int main(int argc, char **argv) {
    if (argc < 6) return fputs("load PORT REQUESTS CONNECTIONS SECONDS GAP_MS [HANG_UP_PERCENT]\n", stderr), 2;
    server = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
    server.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    read_requests(argv[2]);
    int wanted = atoi(argv[3]), dialled = 0;
    double seconds = atof(argv[4]);
    gap_ms = atof(argv[5]);
    hang_up_percent = argc > 6 ? atoi(argv[6]) : 0;
    struct client *clients = calloc(wanted, sizeof *clients);
    struct epoll_event ready[512];
    events = epoll_create1(0);
    counting_from = clock_ms() + RAMP_MS;
    while (clock_ms() < counting_from + seconds * 1000) {
        for (; dialled < wanted && clock_ms() >= counting_from - RAMP_MS * (wanted - dialled) / wanted; dialled++) {
            clients[dialled].wire = malloc(WIRE_BYTES);
            clients[dialled].line = malloc(WIRE_BYTES);
            dial(clients + dialled);
        }
        for (int left = epoll_wait(events, ready, 512, 1), index = 0; index < left; index++) {
            struct client *c = ready[index].data.ptr;
            if (c->socket >= 0 && c->waits_to_write) write_request(c);
            if (c->socket >= 0 && ready[index].events != EPOLLOUT) on_readable(c);
        }
    }
    double best = 1e9, worst = 0;
    int starved = 0;
    for (struct client *c = clients; c < clients + wanted; c++) {
        starved += !c->measured;
        if (c->measured && c->lateness / c->measured < best) best = c->lateness / c->measured;
        if (c->measured && c->lateness / c->measured > worst) worst = c->lateness / c->measured;
    }
    printf("{\"tokens_per_s\": %.0f, \"replies_per_s\": %.0f, \"errors\": %ld, \"wrong\": %ld, \"hang_ups\": %ld, ",
           all_tokens.total / seconds, replies / seconds, failures, wrong, hang_ups);
    printf("\"late_p50_ms\": %.2f, \"late_p99_ms\": %.2f, \"late_max_ms\": %.2f, \"early_ms\": %.2f, ",
           percentile(&all_tokens, 50), percentile(&all_tokens, 99), latest, 0.0 - earliest);
    printf("\"first_p50_ms\": %.2f, \"first_p99_ms\": %.2f, \"starved\": %d, ",
           percentile(&first_tokens, 50), percentile(&first_tokens, 99), starved);
    printf("\"best_connection_ms\": %.2f, \"worst_connection_ms\": %.2f}\n", best, worst);
}
