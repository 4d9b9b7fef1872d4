/* Keeps N calls under way against 127.0.0.1, checks their text, and prints how late their tokens came.
 * It is C so that one core of it outruns one core of any server under test.
 *
 *   load [-1] PORT REQUESTS CONNECTIONS SECONDS GAP_MS
 *
 *   -1  ask no request twice: stop early if they run out. With GAP_MS 0 there is then no ramp
 *
 * REQUESTS has one Chat Completions body a line. REQUESTS.texts has the text of each reply, escaped as in JSON, with tabs
 * between them where several are right. Each token is compared as it comes, so a reply that the end cuts short is too.
 * Token i is the i-th piece of text, and is due i * GAP_MS after the request's last write began.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define RAMP_MS 2000.0 /* connections open over this time, which is not measured */
#define SILENCE_MS 5000.0 /* a call that has had nothing for this long at the end is starved */
#define SLOTS_PER_MS 20
#define SLOTS (60000 * SLOTS_PER_MS)
#define WIRE_BYTES (1 << 17)

struct histogram { long total, slot[SLOTS]; };
struct span { char *start, *end; };
struct request { struct span body, texts; };
enum stage { HEAD, CHUNK_SIZE, CHUNK, LAST_LINE, PLAIN };

struct client {
    int socket, sent, waits_to_write, held, line_length, head_length, is_wrong;
    const struct request *request;
    const char *expected; /* a right text, of which `matched` bytes have come */
    enum stage stage;
    long remaining, token, measured, matched;
    double asked, heard;
    char head[256], *wire, *line; /* the request's head; bytes not yet parsed; the body's unfinished line */
};

static struct histogram all_tokens;
static struct request *requests;
static int request_count, once, ran_out, under_way, events;
static long turn, replies, whole, failures, wrong, early;
static double gap_ms, counting_from;
static struct sockaddr_in server;

static void die(const char *problem, const char *subject) {
    fprintf(stderr, "load: %s%s\n", problem, subject);
    exit(2);
}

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

static void retire(struct client *c) {
    close(c->socket);
    c->socket = -1;
    under_way--;
}

static void fail(struct client *c) {
    failures++;
    retire(c);
}

static void write_request(struct client *c) {
    struct span body = c->request->body;
    int of_head = c->sent < c->head_length ? c->sent : c->head_length;
    char *rest = body.start + c->sent - of_head;
    struct iovec parts[] = {{c->head + of_head, c->head_length - of_head}, {rest, body.end - rest}};
    c->heard = c->asked = clock_ms();
    ssize_t done = sendmsg(c->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
    if (done < 0 && errno != EAGAIN) return fail(c);
    c->sent += done > 0 ? done : 0;
    if (c->waits_to_write == (c->sent < c->head_length + (body.end - body.start))) return;
    c->waits_to_write = !c->waits_to_write;
    epoll_ctl(events, EPOLL_CTL_MOD, c->socket, &(struct epoll_event){EPOLLIN | c->waits_to_write * EPOLLOUT, {c}});
}

static void ask(struct client *c) {
    if (once && turn == request_count) return ran_out = 1, retire(c);
    c->request = requests + turn++ % request_count;
    c->head_length = sprintf(c->head, "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
                             "content-type: application/json\r\ncontent-length: %td\r\n\r\n",
                             c->request->body.end - c->request->body.start);
    c->expected = c->request->texts.start;
    c->stage = HEAD;
    c->sent = c->held = c->line_length = c->token = c->matched = c->is_wrong = 0;
    write_request(c);
}

static void dial(struct client *c) {
    int on = 1;
    c->socket = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    c->waits_to_write = 0;
    under_way++;
    setsockopt(c->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (connect(c->socket, (void *)&server, sizeof server) < 0 && errno != EINPROGRESS) return fail(c);
    epoll_ctl(events, EPOLL_CTL_ADD, c->socket, &(struct epoll_event){EPOLLIN, {c}});
    ask(c);
}

/* Counts the reply as wrong unless some right text goes on with `piece`, or ends here if that is empty. */
static void check(struct client *c, const char *piece, long length) {
    if (c->is_wrong) return;
    for (const char *text = c->expected, *end; text < c->request->texts.end; text = end + 1) {
        const char *next = text + c->matched;
        int fits = next + length <= c->request->texts.end;
        fits = fits && (text == c->expected || !memcmp(text, c->expected, c->matched));
        if (fits && (length ? !memcmp(next, piece, length) : *next == '\t' || *next == '\n')) {
            c->expected = text;
            c->matched += length;
            return;
        }
        end = strpbrk(text, "\t\n");
    }
    c->is_wrong = 1;
    wrong++;
}

static void read_line(struct client *c, double now) {
    c->line[c->line_length] = 0;
    c->line_length = 0;
    char *text = strstr(c->line, "\"content\":"), *end;
    if (!text) return;
    text += strlen("\"content\":");
    text += *text == ' ';
    if (*text++ != '"' || *text == '"') return;
    for (end = text; *end && *end != '"'; end++) end += *end == '\\' && end[1];
    check(c, text, end - text);
    double late = now - (c->asked + c->token * gap_ms);
    early += late < 0;
    if (now >= counting_from) {
        note(&all_tokens, late);
        c->measured++;
    }
    c->token++;
}

static void read_body(struct client *c, const char *data, long length, double now) {
    for (const char *end = data + length, *stop; data < end; data = stop + 1) {
        if (!(stop = memchr(data, '\n', end - data))) stop = end;
        if (c->line_length + (stop - data) >= WIRE_BYTES) die("a line is too long", "");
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
    double now = c->heard = clock_ms();
    c->held += got;
    int state = got > 0 ? parse(c, now) : -1;
    if (state < 0) {
        fail(c);
    } else if (state > 0) {
        check(c, "", 0);
        whole++;
        replies += now >= counting_from;
        ask(c);
    }
}

static struct span mapped(const char *path) {
    int file = open(path, O_RDONLY);
    off_t size = lseek(file, 0, SEEK_END);
    char *start = size > 0 ? mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0) : MAP_FAILED;
    if (start == MAP_FAILED) die("cannot read ", path);
    return (struct span){start, start + size};
}

static struct span take_line(struct span *file) {
    struct span line = {file->start, memchr(file->start, '\n', file->end - file->start)};
    if (!line.end) die("a whole line is missing from the requests or their texts", "");
    file->start = line.end + 1;
    return line;
}

static void read_requests(const char *path) {
    char texts_path[4096];
    snprintf(texts_path, sizeof texts_path, "%s.texts", path);
    for (struct span bodies = mapped(path), texts = mapped(texts_path); bodies.start < bodies.end; request_count++) {
        requests = reallocarray(requests, request_count + 1, sizeof *requests);
        requests[request_count] = (struct request){take_line(&bodies), take_line(&texts)};
    }
}

int main(int argc, char **argv) {
    once = argc > 1 && !strcmp(argv[1], "-1");
    if (argc - once != 6) die("expected [-1] PORT REQUESTS CONNECTIONS SECONDS GAP_MS", "");
    argv += 1 + once;
    server = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(atoi(argv[0]))};
    server.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    read_requests(argv[1]);
    int wanted = atoi(argv[2]), dialled = 0;
    gap_ms = atof(argv[4]);
    struct client *clients = calloc(wanted, sizeof *clients);
    struct epoll_event ready[512];
    events = epoll_create1(0);
    double ramp_ms = once && !gap_ms ? 0 : RAMP_MS;
    counting_from = clock_ms() + ramp_ms;
    double now, end = counting_from + atof(argv[3]) * 1000;
    /* Out of requests, a paced load ends at once, since fewer streams would flatter it. An unpaced one is awaited. */
    while ((now = clock_ms()) < end && !(ran_out && (gap_ms || !under_way))) {
        for (; dialled < wanted && clock_ms() >= counting_from - ramp_ms * (wanted - dialled) / wanted; dialled++) {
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
    if (now <= counting_from) die("the requests ran out before the ramp ended", "");
    double seconds = (now - counting_from) / 1000;
    int starved = 0;
    for (struct client *c = clients; c < clients + wanted; c++)
        starved += c->socket >= 0 && (!c->measured || now - c->heard > SILENCE_MS);
    printf("{\"tokens_per_s\": %.0f, \"replies_per_s\": %.0f, ", all_tokens.total / seconds, replies / seconds);
    printf("\"late_p50_ms\": %.2f, \"late_p99_ms\": %.2f, ", percentile(&all_tokens, 50), percentile(&all_tokens, 99));
    printf("\"whole\": %ld, \"errors\": %ld, \"wrong\": %ld, \"early\": %ld, \"starved\": %d}\n",
           whole, failures, wrong, early, starved);
}
