/* A library without relocations, so mmap alone can load it. */
__attribute__((noipa)) void payload_leaf(volatile char *page) { *page = 1; }

void payload_entry(char *page)
{
    payload_leaf(page);
    __asm__ volatile("");
}
