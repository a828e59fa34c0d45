/* A library that needs no relocation, so that mapping it is all it takes to load it. */
__attribute__((noipa)) void payload_leaf(void)
{
    for (volatile unsigned left = 200000; left > 0; left--)
        continue;
}

void payload_entry(void)
{
    payload_leaf();
    __asm__ volatile("");
}
