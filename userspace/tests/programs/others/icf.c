/* Two functions that identical code folding (ICF) merges, and one with a .cold part. */
#include "../work.h"

NOINLINE void encrypt_block(void) { FAULT(); }
NOINLINE void checksum_block(void) { FAULT(); }
NOINLINE void verify(void) { WHILE_WORKING checksum_block(); }

static volatile int is_full = 1;
NOINLINE __attribute__((cold)) void log_resize(void) { is_full = 0; }
NOINLINE void insert_row(void)
{
    if (is_full) {
        log_resize();
        WORK();
    }
    is_full = 1;
}

int main(void)
{
    encrypt_block();
    verify();
    insert_row();
}
