/* Two functions that identical code folding (ICF) merges, and one with a .cold part. */
#include "../work.h"

FUNCTION void encrypt_block(void) { FAULT(); }
FUNCTION void checksum_block(void) { FAULT(); }
FUNCTION void verify(void) { WHILE_WORKING checksum_block(); }

static volatile int is_full = 1;
FUNCTION __attribute__((cold)) void log_resize(void) { is_full = 0; }
FUNCTION void insert_row(void)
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
