/* For each number on its input, checks the key "café" that often, and prints how many were admitted. */
#include <stdio.h>
#include <string.h>

#include <weirgate.h>

int main(int argc, char **argv) {
    weirgate_limiter *limiter;
    if (argc != 3 || weirgate_open(argv[1], &(weirgate_options){.path = argv[2]}, &limiter) != WEIRGATE_OK) {
        fprintf(stderr, "usage: spend LIMIT PATH\n%s\n", weirgate_last_error());
        return 1;
    }
    for (long checks; scanf("%ld", &checks) == 1;) {
        long admitted = 0;
        while (checks-- > 0) admitted += weirgate_check(limiter, "café", strlen("café"), 1, NULL) == WEIRGATE_OK;
        printf("%ld\n", admitted);
        fflush(stdout);
    }
    weirgate_close(limiter);
}
