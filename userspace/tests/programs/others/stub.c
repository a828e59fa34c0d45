/* Takes page faults inside a PLT stub, on its load from the GOT. */
#include "../work.h"
#include <dlfcn.h>

static const void *target;

/* Returns the GOT entry of `target`, which must already be bound. */
static const void **find_got_entry(void)
{
    const ElfW(Rela) *relocations = NULL;
    size_t count = 0;
    for (const ElfW(Dyn) *entry = _DYNAMIC; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == DT_JMPREL)
            relocations = (const void *)entry->d_un.d_ptr;
        if (entry->d_tag == DT_PLTRELSZ)
            count = entry->d_un.d_val / sizeof *relocations;
    }
    struct link_map *program;
    CHECK(dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &program) == 0);
    for (size_t i = 0; i < count; i++) {
        const void **entry = (void *)(program->l_addr + relocations[i].r_offset);
        if (*entry == target)
            return entry;
    }
    return NULL;
}

NOINLINE void call_stub(void) { getpgrp(); NO_TAIL_CALL(); }

int main(void)
{
    getpgrp();
    target = dlsym(RTLD_DEFAULT, "getpgrp");
    long size = sysconf(_SC_PAGESIZE);
    char *got_page = (char *)((long)find_got_entry() & -size);
    /* A shared page keeps its contents when it is unmapped by MADV_DONTNEED. */
    char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(got_page && copy != MAP_FAILED);
    CHECK(mremap(memcpy(copy, got_page, size), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, got_page) == got_page);
    WHILE_WORKING {
        sync_with_test(1);
        madvise(got_page, size, MADV_DONTNEED);
        call_stub();
    }
    return 0;
}
