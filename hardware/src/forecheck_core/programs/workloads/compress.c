// Compresses a text of random words by LZW, whose dictionary is a hash table, and expands it again.
#include "workload.h"

enum { LENGTH = 150 * SCALE, CODES = 4096, SLOT_BITS = 13 };

static const char *const WORDS[16] = {"the ",  "of ",   "and ",   "a ",     "to ",      "in ",     "is ",     "that ",
                                      "core ", "lane ", "clock ", "check ", "record, ", "memory ", "result ", "fault. "};
static uint8_t text[LENGTH + 8], suffix[CODES];
static uint16_t codes[LENGTH], prefix[CODES], slots[1 << SLOT_BITS];

static uint16_t *slot_of(uint32_t code, uint8_t byte) {
    uint32_t at = (code << 8 | byte) * 2654435761u >> (32 - SLOT_BITS);
    while (slots[at] && (prefix[slots[at]] != code || suffix[slots[at]] != byte))
        at = (at + 1) % (1 << SLOT_BITS);
    return &slots[at];
}

static int compress(void) {
    uint32_t code = text[0], known = 256, count = 0;
    for (int at = 1; at < LENGTH; at++) {
        uint16_t *slot = slot_of(code, text[at]);
        if (*slot) {
            code = *slot;
            continue;
        }
        if (known < CODES)
            prefix[known] = code, suffix[known] = text[at], *slot = known++;
        codes[count++] = code;
        code = text[at];
    }
    codes[count] = code;
    return count + 1;
}

static uint32_t expand(uint32_t code, uint32_t checksum) {
    return code < 256 ? fold(checksum, code) : fold(expand(prefix[code], checksum), suffix[code]);
}

int main(void) {
    uint32_t state = first_state();
    for (int at = 0; at < LENGTH;)
        for (const char *letter = WORDS[next_random(&state) >> 28]; *letter;)
            text[at++] = *letter++;
    const int count = compress();
    uint32_t checksum = count;
    for (int at = 0; at < count; at++)
        checksum = expand(codes[at], checksum);
    print_checksum(checksum);
}
