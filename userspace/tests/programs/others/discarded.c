// Linked with --gc-sections after code without debug info. The DWARF of the discarded `dead` then starts at
// address 0 and overlaps that code.
static inline __attribute__((always_inline)) void dead_inline(void) { __asm__ volatile(".fill 60000"); }
void dead(void) { dead_inline(); }

// Without a live function, the linker would drop this file's DWARF.
__attribute__((constructor)) static void kept(void) { __asm__ volatile(""); }
