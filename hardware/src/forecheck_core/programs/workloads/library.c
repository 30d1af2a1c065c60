// Formats records as lines of text, sorts the lines and reads their numbers back, all through the C library.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "workload.h"

enum { LINES = 1 + 9 * SCALE / 4 };

static int compare(const void *left, const void *right) { return strcmp(*(char *const *)left, *(char *const *)right); }

int main(void) {
    static char *lines[LINES];
    uint32_t state = first_state(), checksum = 0;
    for (int number = 0; number < LINES; number++) {
        const unsigned luck = next_random(&state);
        char line[48];
        snprintf(line, sizeof line, "%-4s %08x %d", &"bank\0lane\0unit\0row"[luck % 4 * 5], luck, (int)luck >> 12);
        lines[number] = strcpy(malloc(strlen(line) + 1), line);
    }
    qsort(lines, LINES, sizeof *lines, compare);
    for (int number = 0; number < LINES; number++) {
        char *rest;
        checksum = fold(checksum, strtoul(strchr(lines[number], ' '), &rest, 16));
        checksum = fold(checksum, strtol(rest, 0, 10));
        free(lines[number]);
    }
    print_checksum(checksum);
}
