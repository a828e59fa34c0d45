/* Workloads that are hard to unwind or symbolize. */
#include "work.h"
#include <elf.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <sys/wait.h>

NOINLINE void spin(void) { WORK(); }
NOINLINE void middle(void) { spin(); NO_TAIL_CALL(); }

/* Leaves stale return addresses on the stack, which the next function then covers with an unwritten array. */
NOINLINE void stale(int depth) { if (depth > 0) stale(depth - 1); else getppid(); NO_TAIL_CALL(); }
NOINLINE void unused_locals(void) { char unused[600]; __asm__ volatile("" : : "r"(unused)); WORK(); }
NOINLINE void by_pointer(void (*function)(void)) { stale(20); function(); NO_TAIL_CALL(); }

NOINLINE void *in_thread(void *unused) { middle(); return unused; }
NOINLINE void handler(int number) { (void)number; spin(); NO_TAIL_CALL(); }
NOINLINE void interrupted(void) { raise(SIGUSR1); NO_TAIL_CALL(); }

/* These two functions realign the stack and keep the CFA in a general register, as crypto code does. in_r11 is a
 * leaf and uses a scratch register. in_r12 uses a callee-saved register, which its callee saves and reuses. */
void in_r11(char *page), in_r12(char *page);
#ifdef __aarch64__
/* On arm64, non-leaf functions use the frame pointer for this, so there is no in_r12. */
__asm__(".text\n"
        ".type in_r11, @function; in_r11: .cfi_startproc\n"
        "  mov x11, sp; .cfi_def_cfa_register x11\n"
        "  sub x9, sp, 200; and sp, x9, -64\n"
        "  strb wzr, [x0]\n"
        "  mov sp, x11; .cfi_def_cfa_register sp\n"
        "  ret; .cfi_endproc; .size in_r11, . - in_r11\n");
NOINLINE void in_registers(void) { WHILE_WORKING in_r11(fresh_page()); }
#define MACHINE EM_AARCH64
/* stp x29, x30, [sp, -16]!; mov x29, sp; blr x0; ldp x29, x30, [sp], 16; ret */
#define TRAMPOLINE "\xfd\x7b\xbf\xa9\xfd\x03\x00\x91\x00\x00\x3f\xd6\xfd\x7b\xc1\xa8\xc0\x03\x5f\xd6"
#else
__asm__(".text\n"
        ".type in_r11, @function; in_r11: .cfi_startproc\n"
        "  mov %rsp, %r11; .cfi_def_cfa_register %r11\n"
        "  sub $200, %rsp; and $-64, %rsp\n"
        "  movb $0, (%rdi)\n"
        "  mov %r11, %rsp; .cfi_def_cfa_register %rsp\n"
        "  ret; .cfi_endproc; .size in_r11, . - in_r11\n"
        ".type in_r12, @function; in_r12: .cfi_startproc\n"
        "  push %r12; .cfi_def_cfa_offset 16; .cfi_offset %r12, -16\n"
        "  mov %rsp, %r12; .cfi_def_cfa_register %r12\n"
        "  sub $200, %rsp; and $-64, %rsp; call reuses_r12\n"
        "  mov %r12, %rsp; .cfi_def_cfa_register %rsp\n"
        "  pop %r12; .cfi_def_cfa_offset 8; .cfi_restore %r12\n"
        "  ret; .cfi_endproc; .size in_r12, . - in_r12\n");
NOINLINE void reuses_r12(char *page) { __asm__ volatile("xor %%r12d, %%r12d; movb $0, (%0)" : : "r"(page) : "r12"); }
NOINLINE void in_registers(void) { WHILE_WORKING { in_r11(fresh_page()); in_r12(fresh_page()); } }
#define MACHINE EM_X86_64
/* sub $8, %rsp; call *%rdi; add $8, %rsp; ret */
#define TRAMPOLINE "\x48\x83\xec\x08\xff\xd7\x48\x83\xc4\x08\xc3"
#endif

NOINLINE void spawn(void)
{
    pid_t child = vfork();
    if (child == 0) {
        usleep(20000);
        _exit(0);
    }
    CHECK(waitpid(child, NULL, 0) == child);
}

static char *map_jit_code(const char *code, size_t size)
{
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    memcpy(page, code, size);
    __builtin___clear_cache(page, page + size);
    return page;
}

/* Emits a trampoline that calls its argument, as CPython's -X perf does, and logs it to a jitdump. */
static void (*trampoline(const char *name))(void (*)(void))
{
    static const char code[] = TRAMPOLINE;
    static int jitdump, count;
    if (count++ == 0) {
        char path[32];
        snprintf(path, sizeof path, "jit-%d.dump", getpid());
        uint32_t header[10] = { 0x4a695444, 1, sizeof header, MACHINE, 0, getpid() };
        jitdump = open(path, O_CREAT | O_TRUNC | O_RDWR, 0600);
        CHECK(write(jitdump, header, sizeof header) > 0);
        CHECK(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, jitdump, 0) != MAP_FAILED);
    }
    char *start = map_jit_code(code, sizeof code);
    uint64_t size = 7 * 8 + strlen(name) + 1 + sizeof code;
    uint64_t load[7] = { size << 32, 0, 0, (size_t)start, (size_t)start, sizeof code, count };
    CHECK(write(jitdump, load, sizeof load) > 0 && write(jitdump, name, strlen(name) + 1) > 0);
    CHECK(write(jitdump, code, sizeof code) > 0);
    return (void (*)(void (*)(void)))start;
}
NOINLINE void evaluate(void) { trampoline("script_inner")(spin); NO_TAIL_CALL(); }

/* This function has its own page, so that the page can be remapped while the rest of the program runs. */
__attribute__((noipa, aligned(4096), section("movable"))) void moved(void) { WORK(); }
__asm__(".pushsection movable, \"ax\"; .subsection 1; .balign 4096; .popsection");

static void move_text(void)
{
    static char copy[4096];
    memcpy(copy, (void *)moved, sizeof copy);
    CHECK(mmap(moved, sizeof copy, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == moved);
    memcpy((void *)moved, copy, sizeof copy);
    CHECK(mprotect(moved, sizeof copy, PROT_READ | PROT_EXEC) == 0);
}

/* Maps the ELF file embedded at offset `start` of `path`, and calls its entry point. */
NOINLINE void run_embedded(const char *path, long start)
{
    int file = open(path, O_RDONLY);
    char *base = mmap(NULL, 1 << 16, PROT_READ, MAP_PRIVATE, file, start);
    CHECK(base != MAP_FAILED);
    Elf64_Ehdr *header = (Elf64_Ehdr *)base;
    Elf64_Phdr *code = (Elf64_Phdr *)(base + header->e_phoff);
    while (code->p_type != PT_LOAD || !(code->p_flags & PF_X))
        code++;
    int flags = MAP_PRIVATE | MAP_FIXED;
    CHECK(mmap(base + code->p_vaddr, code->p_filesz, PROT_READ | PROT_EXEC, flags, file, start + code->p_offset) != MAP_FAILED);
    WHILE_WORKING ((void (*)(char *))(base + header->e_entry))(fresh_page());
}

int main(int argc, char **argv)
{
    MODE("direct") middle();
    MODE("stale") by_pointer(unused_locals);
    MODE("thread") pthread_join(new_thread(in_thread), NULL);
    MODE("signal") signal(SIGUSR1, handler), interrupted();
    MODE("registers") in_registers();
    MODE("vfork") for (int turn = 0; turn < 10; turn++) spawn();
    MODE("trampolines") trampoline("script_outer")(evaluate);
    MODE("moved") move_text(), moved();
    MODE("embedded") run_embedded(argv[2], atol(argv[3]));
    return 0;
}
