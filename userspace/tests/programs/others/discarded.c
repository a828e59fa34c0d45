// Linked with --gc-sections after code that has no debug entries. Those of `dead` then start at
// address 0, and cover that code.
static inline __attribute__((always_inline)) void dead_inline(void) { __asm__ volatile(".fill 60000"); }
void dead(void) { dead_inline(); }

// Without a live function, the linker would drop the file's debug entries.
__attribute__((constructor)) static void kept(void) { __asm__ volatile(""); }
