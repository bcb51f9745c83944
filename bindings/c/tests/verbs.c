/* Every function, with right and wrong arguments. It makes its files in the working directory. */
#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <weirgate.h>

#define SECOND UINT64_C(1000000000)
#define HOUR (3600 * SECOND)
#define NEAR(time, expected) ((time) <= (expected) && (time) > (expected) - 120 * SECOND)
#define FAILS(call, status, words) assert((call) == (status) && strstr(weirgate_last_error(), words))

/* Programs that were built against an earlier header depend on these. */
_Static_assert(sizeof(weirgate_answer) == 64 && offsetof(weirgate_answer, reason) == 48, "answer");
_Static_assert(sizeof(weirgate_options) == 48 + 2 * sizeof(char *), "options");
_Static_assert(sizeof(weirgate_stats) == 64 && sizeof(weirgate_receipt) == 16, "stats and receipt");

static weirgate_limiter *limiter;
static weirgate_answer answer;
static weirgate_receipt receipt;

static void rates(weirgate_options options) {
    assert(weirgate_open("24/day burst 3", &options, &limiter) == WEIRGATE_OK);
    assert(weirgate_check(limiter, "a\0b", 3, 2, &answer) == WEIRGATE_OK);
    assert(answer.remaining == 1 && answer.capacity == 3 && NEAR(answer.reset_after_ns, 2 * HOUR));
    assert(answer.reason == WEIRGATE_REASON_NONE && answer.retry_after_ns == 0 && answer.delay_ns == 0);
    assert(weirgate_check(limiter, "a\0b", 3, 2, &answer) == WEIRGATE_DENIED);
    assert(answer.reason == WEIRGATE_REASON_TOO_FAST && NEAR(answer.retry_after_ns, HOUR));
    assert(weirgate_check(limiter, "a\0c", 3, 3, NULL) == WEIRGATE_OK);
    assert(weirgate_check(limiter, NULL, 0, UINT64_MAX, &answer) == WEIRGATE_DENIED);
    assert(answer.reason == WEIRGATE_REASON_NEVER_FITS && answer.retry_after_ns == WEIRGATE_NEVER);

    assert(weirgate_charge(limiter, "k", 1, 5, &answer) == WEIRGATE_OK && answer.overdrawn == 2);
    assert(weirgate_refund(limiter, "k", 1, 3) == WEIRGATE_OK);
    assert(weirgate_peek(limiter, "k", 1, 1, &answer) == WEIRGATE_OK && answer.remaining == 1);
    assert(weirgate_reset(limiter, "k", 1) == WEIRGATE_OK);
    assert(weirgate_check_with_receipt(limiter, "k", 1, 3, &receipt, NULL) == WEIRGATE_OK);
    assert(weirgate_settle(limiter, "k", 1, &receipt, 1, &answer) == WEIRGATE_OK && answer.remaining == 2);

    assert(weirgate_wait(limiter, "k", 1, 2, 0, &answer) == WEIRGATE_OK && answer.remaining == 0);
    assert(weirgate_wait(limiter, "k", 1, 1, SECOND, &answer) == WEIRGATE_DENIED && NEAR(answer.retry_after_ns, HOUR));
    assert(weirgate_reserve(limiter, "k", 1, 1, WEIRGATE_NEVER, &answer) == WEIRGATE_OK && NEAR(answer.delay_ns, HOUR));
    assert(answer.reason == WEIRGATE_REASON_NONE && answer.overdrawn == 1);

    weirgate_stats stats;
    assert(weirgate_get_stats(limiter, &stats) == WEIRGATE_OK && stats.max_keys == 100 && stats.keys_in_debt == 3);
    assert(weirgate_set_limit(limiter, "24/day burst 9") == WEIRGATE_OK);
    assert(weirgate_peek(limiter, "k", 1, 1, &answer) == WEIRGATE_OK && answer.remaining == 5);
    assert(weirgate_verify_file(limiter) == WEIRGATE_OK);
    weirgate_close(limiter);
}

static void own_limits(weirgate_options options) {
    weirgate_limiter *pro;
    options.flags = WEIRGATE_ADJUSTABLE;
    options.algorithm = "fixed-window";
    assert(weirgate_open("1/year", &options, &limiter) == WEIRGATE_OK);
    assert(weirgate_with_limit(limiter, "3/year", &pro) == WEIRGATE_OK);
    assert(weirgate_check(limiter, "k", 1, 1, NULL) == WEIRGATE_OK);
    weirgate_close(limiter);
    assert(weirgate_check(pro, "k", 1, 1, &answer) == WEIRGATE_OK && answer.remaining == 1);
    assert(weirgate_with_limit(pro, "3/day", &limiter) == WEIRGATE_ERROR_MISMATCH && !limiter);
    weirgate_close(pro);
}

static void places(weirgate_options options) {
    assert(weirgate_open_concurrent(1, HOUR, &options, &limiter) == WEIRGATE_OK);
    assert(weirgate_check_with_receipt(limiter, "k", 1, 1, &receipt, NULL) == WEIRGATE_OK);
    assert(weirgate_check(limiter, "k", 1, 1, NULL) == WEIRGATE_DENIED);
    assert(weirgate_settle(limiter, "k", 1, &receipt, 0, NULL) == WEIRGATE_OK);
    assert(weirgate_set_limit(limiter, "2") == WEIRGATE_OK);
    assert(weirgate_check(limiter, "k", 1, 2, NULL) == WEIRGATE_OK);
    FAILS(weirgate_set_limit(limiter, "2/s"), WEIRGATE_ERROR_ARGUMENT, "places");
    weirgate_close(limiter);
}

static void lockouts(weirgate_options options) {
    assert(weirgate_open_lockout(HOUR, &options, &limiter) == WEIRGATE_OK);
    assert(weirgate_check(limiter, "k", 1, 1, NULL) == WEIRGATE_OK);
    assert(weirgate_peek(limiter, "k", 1, 1, &answer) == WEIRGATE_DENIED && NEAR(answer.retry_after_ns, HOUR));
    weirgate_close(limiter);
}

static void full_table(weirgate_options options) {
    options.flags = WEIRGATE_DENY_WHEN_FULL;
    assert(weirgate_open("1/day", &options, &limiter) == WEIRGATE_OK);
    int key = 0;
    while (key < 10000 && weirgate_check(limiter, &key, sizeof key, 1, &answer) == WEIRGATE_OK) key++;
    assert(key >= 100 && answer.reason == WEIRGATE_REASON_TABLE_FULL);
    weirgate_close(limiter);
}

static void a_fork_shares_the_file(void) {
    weirgate_options options = {.path = "forked", .max_keys = 100};
    assert(weirgate_open("1/day", &options, &limiter) == WEIRGATE_OK);
    int status;
    if (fork() == 0) _exit(weirgate_check(limiter, "k", 1, 1, NULL));
    assert(wait(&status) > 0 && status == 0);
    assert(weirgate_check(limiter, "k", 1, 1, NULL) == WEIRGATE_DENIED);
    assert(unlink("forked") == 0);
    FAILS(weirgate_verify_file(limiter), WEIRGATE_ERROR_STORAGE, "forked");
    weirgate_close(limiter);
}

static void a_file_that_forgot_its_usage_says_so(void) {
    assert(weirgate_open("1/day", &(weirgate_options){.path = "torn", .max_keys = 10}, &limiter) == WEIRGATE_OK);
    assert(weirgate_verify_usage(limiter) == WEIRGATE_OK);
    weirgate_close(limiter);
    // Another boot, and a change of the limit that is half written.
    FILE *file = fopen("torn", "r+b");
    assert(file && fseek(file, 256, SEEK_SET) == 0 && fputs("reboot", file) >= 0);
    assert(fseek(file, 536, SEEK_SET) == 0 && fputs("rate", file) >= 0);
    assert(fseek(file, 288, SEEK_SET) == 0 && fputc(1, file) == 1 && fclose(file) == 0);
    assert(weirgate_open("1/day", &(weirgate_options){.path = "torn", .max_keys = 10}, &limiter) == WEIRGATE_OK);
    FAILS(weirgate_verify_usage(limiter), WEIRGATE_ERROR_STORAGE, "forgotten all usage");
    weirgate_close(limiter);
}

static void wrong_opens(void) {
#define OPEN(limit, ...) weirgate_open(limit, &(weirgate_options){__VA_ARGS__}, &limiter)
    FAILS(weirgate_open(NULL, NULL, &limiter), WEIRGATE_ERROR_ARGUMENT, "`limit` is null");
    assert(!limiter);
    FAILS(weirgate_open("1/s", NULL, NULL), WEIRGATE_ERROR_ARGUMENT, "`out` is null");
    FAILS(OPEN("\xff", 0), WEIRGATE_ERROR_ARGUMENT, "UTF-8");
    FAILS(OPEN("1/fortnight", 0), WEIRGATE_ERROR_LIMIT, "fortnight");
    FAILS(OPEN("1/s", .algorithm = "guess"), WEIRGATE_ERROR_LIMIT, "guess");
    FAILS(OPEN("1/s", .flags = 8), WEIRGATE_ERROR_ARGUMENT, "flag");
    FAILS(OPEN("1/s", .flags = WEIRGATE_DENY_WHEN_FULL | WEIRGATE_EVICT_WHEN_FULL), WEIRGATE_ERROR_ARGUMENT, "flag");
    FAILS(OPEN("1/s", .reserved = {0, 1}), WEIRGATE_ERROR_ARGUMENT, "reserved");
    FAILS(OPEN("1/s", .path = "redis://host"), WEIRGATE_ERROR_ARGUMENT, "is a URL");
    FAILS(OPEN("1/s", .path = "missing/limits"), WEIRGATE_ERROR_STORAGE, "missing");
    FAILS(OPEN("1/s", .path = "log", .algorithm = "sliding-log"), WEIRGATE_ERROR_ARGUMENT, "sliding");
    FAILS(OPEN("1/s", .path = "0", .algorithm = "fixed-window"), WEIRGATE_ERROR_MISMATCH, "");
    weirgate_status extremes[] = {
        OPEN("1/s", .max_keys = UINT64_MAX),
        OPEN("1/s", .path = ""),
        weirgate_open_concurrent(UINT64_MAX, UINT64_MAX, NULL, &limiter),
        weirgate_open_concurrent(1, 0, NULL, &limiter),
        weirgate_open_lockout(0, NULL, &limiter),
        weirgate_open_lockout(UINT64_MAX, NULL, &limiter),
        weirgate_open_lockout(HOUR, &(weirgate_options){.algorithm = "fixed-window"}, &limiter),
    };
    for (size_t i = 0; i < sizeof extremes / sizeof *extremes; i++) {
        assert(extremes[i] < 0 && extremes[i] != WEIRGATE_ERROR_INTERNAL);
    }
}

static void wrong_calls(void) {
    weirgate_stats stats;
    weirgate_limiter *other;
    assert(weirgate_open("1/day", NULL, &limiter) == WEIRGATE_OK);
    weirgate_status statuses[] = {
        weirgate_check(NULL, "k", 1, 1, &answer),
        weirgate_check(limiter, NULL, 1, 1, &answer),
        weirgate_check(limiter, "k", (size_t)-1, 1, &answer),
        weirgate_peek(NULL, "k", 1, 1, &answer),
        weirgate_charge(NULL, "k", 1, 1, &answer),
        weirgate_refund(NULL, "k", 1, 1),
        weirgate_reset(NULL, "k", 1),
        weirgate_check_with_receipt(limiter, "k", 1, 1, NULL, &answer),
        weirgate_settle(limiter, "k", 1, NULL, 1, &answer),
        weirgate_reserve(limiter, "k", 1, 1, 0, NULL),
        weirgate_wait(NULL, "k", 1, 1, 0, NULL),
        weirgate_set_limit(NULL, "1/s"),
        weirgate_set_limit(limiter, NULL),
        weirgate_with_limit(NULL, "1/s", &other),
        weirgate_with_limit(limiter, NULL, &other),
        weirgate_get_stats(NULL, &stats),
        weirgate_get_stats(limiter, NULL),
        weirgate_verify_file(NULL),
        weirgate_verify_usage(NULL),
    };
    for (size_t i = 0; i < sizeof statuses / sizeof *statuses; i++) assert(statuses[i] == WEIRGATE_ERROR_ARGUMENT);
    assert(weirgate_check(limiter, "k", 1, 1, NULL) == WEIRGATE_OK);
    assert(weirgate_settle(limiter, "k", 1, &(weirgate_receipt){{UINT64_MAX, UINT64_MAX}}, 0, NULL) == WEIRGATE_OK);
    assert(weirgate_charge(limiter, "k", 1, UINT64_MAX, &answer) == WEIRGATE_OK && answer.remaining == 0);
    weirgate_close(limiter);
    weirgate_close(NULL);
}

static void batches(weirgate_options options) {
    assert(weirgate_open("5/day", &options, &limiter) == WEIRGATE_OK);
    weirgate_request requests[] = {{"a", 1, 3}, {"b", 1, 5}, {"a", 1, 3}, {NULL, 1, 1}};
    bool admitted[3];
    weirgate_answer answers[3];
    FAILS(weirgate_check_batch(limiter, requests, 4, NULL, NULL), WEIRGATE_ERROR_ARGUMENT, "key");
    FAILS(weirgate_check_batch(limiter, NULL, 1, NULL, NULL), WEIRGATE_ERROR_ARGUMENT, "requests");
    assert(weirgate_prefetch(limiter, "a", 1) == WEIRGATE_OK);
    assert(weirgate_check_batch(limiter, NULL, 0, NULL, NULL) == WEIRGATE_OK);
    assert(weirgate_check_batch(limiter, requests, 3, admitted, answers) == WEIRGATE_DENIED);
    assert(admitted[0] && admitted[1] && !admitted[2]);
    assert(answers[1].remaining == 0 && answers[2].remaining == 2 && answers[2].reason == WEIRGATE_REASON_TOO_FAST);
    requests[0].cost = 2;
    assert(weirgate_check_batch(limiter, requests, 1, NULL, NULL) == WEIRGATE_OK);
    weirgate_close(limiter);
}

/* With no size the table grows, and a full month forgets a key only if it is told to. */
static void months(weirgate_options options) {
    const uint64_t sizes[] = {1, 1, 0}, flags[] = {0, WEIRGATE_EVICT_WHEN_FULL, 0};
    const int admitted[] = {20, 200, 200}, again[] = {0, 200, 0};
    for (int round = 0; round < 3; round++) {
        options.max_keys = sizes[round];
        options.flags = flags[round];
        assert(weirgate_open("1/month", &options, &limiter) == WEIRGATE_OK);
        int counts[2] = {0, 0};
        for (int turn = 0; turn < 400; turn++) {
            int key = turn % 200;
            counts[turn / 200] += weirgate_check(limiter, &key, sizeof key, 1, NULL) == WEIRGATE_OK;
        }
        assert(counts[0] == admitted[round] && counts[1] <= again[round] && counts[1] >= again[round] - 20);
        weirgate_close(limiter);
        assert(!options.path || unlink(options.path) == 0);
    }
}

int main(void) {
    assert(strcmp(weirgate_last_error(), "") == 0);
    void (*const tests[])(weirgate_options) = {rates, own_limits, places, lockouts, full_table, batches, months};
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
        const char path[] = {(char)('0' + i), 0};
        tests[i]((weirgate_options){.max_keys = 100});
        tests[i]((weirgate_options){.max_keys = 100, .path = path});
    }
    a_fork_shares_the_file();
    a_file_that_forgot_its_usage_says_so();
    wrong_opens();
    wrong_calls();
    puts("passed");
}
