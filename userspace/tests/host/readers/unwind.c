/* Reference unwinder: unwinds a single-process perf.data with elfutils, to compare with sysprof-rs.
 *
 * Prints one line per sample: PATH+OFFSET of an instruction byte for each frame, innermost first, then
 * "whole" for a complete stack or "truncated" if the CFI or the stack copy ran out. */
#define _GNU_SOURCE
#include <elfutils/libdwfl.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "%s failed\n", #condition), exit(1)))

static struct mapping { uint64_t start, size, offset; const char *path; } mappings[1024];
static int n_mappings;
static Dwfl *dwfl;

/* The current sample. perf's order is ax, bx, cx, dx, si, di, bp, sp, ip, flags, cs, ss, r8 to r15. */
static const uint64_t *registers;
static const char *stack;
static uint64_t stack_bytes;
static int depth;
static bool follows_trampoline, is_complete;

static pid_t next_thread(Dwfl *unused, void *argument, void **thread) { return *thread ? 0 : (*thread = dwfl, 1); }

static bool read_stack(Dwfl *unused, Dwarf_Addr address, Dwarf_Word *value, void *argument)
{
    uint64_t offset = address - registers[7];
    return offset < stack_bytes && offset + 8 <= stack_bytes && memcpy(value, stack + offset, 8);
}

static bool set_registers(Dwfl_Thread *thread, void *argument)
{
    static const int from_perf[17] = { 0, 3, 2, 1, 4, 5, 6, 7, 12, 13, 14, 15, 16, 17, 18, 19, 8 };
    Dwarf_Word values[17];
    for (int number = 0; number < 17; number++)
        values[number] = registers[from_perf[number]];
    return dwfl_thread_state_registers(thread, 0, 17, values);
}

static int print_frame(Dwfl_Frame *frame, void *argument)
{
    Dwarf_Addr address, bias;
    bool is_activation;
    if (!dwfl_frame_pc(frame, &address, &is_activation))
        return DWARF_CB_ABORT;
    /* elfutils reports both the signal trampoline and the interrupted frame as activations. */
    bool is_interrupted = depth++ == 0 || follows_trampoline;
    follows_trampoline = is_activation && !is_interrupted;
    address -= !is_interrupted;
    struct mapping *it = mappings;
    while (it < mappings + n_mappings && address - it->start >= it->size)
        it++;
    if (it == mappings + n_mappings)
        return DWARF_CB_ABORT;
    printf("%s+%lx ", it->path, address - it->start + it->offset);

    /* Without CFI, elfutils would fall back to the frame pointer, which is only a heuristic. */
    Dwarf_CFI *table = dwfl_module_eh_cfi(dwfl_addrmodule(dwfl, address), &bias);
    Dwarf_Frame *row;
    if (!table || dwarf_cfi_addrframe(table, address - bias, &row) != 0)
        return DWARF_CB_ABORT;
    Dwarf_Op buffer[3], *rule;
    size_t length;
    is_complete = dwarf_frame_register(row, 16, buffer, &rule, &length) == 0 && length == 0 && rule == buffer;
    free(row);
    return is_complete ? DWARF_CB_ABORT : DWARF_CB_OK;
}

static void add_mapping(const uint64_t *words)
{
    struct mapping it = { words[2], words[3], words[4], (const char *)(words + 9) };
    int file = open(it.path, O_RDONLY);
    if (strcmp(it.path, "[vdso]") == 0) {
        file = memfd_create("vdso", 0);
        CHECK(write(file, (void *)getauxval(AT_SYSINFO_EHDR), it.size) > 0);
    }
    CHECK(n_mappings < 1024);
    /* With GNU ld, the text segment's virtual address equals its file offset. */
    if (file >= 0 && dwfl_report_elf(dwfl, it.path, it.path, file, it.start - it.offset, false))
        mappings[n_mappings++] = it;
}

static void print_sample(const uint64_t *words, uint64_t fields)
{
    uint64_t before_chain = PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME
        | PERF_SAMPLE_ADDR | PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_CPU | PERF_SAMPLE_PERIOD;
    words += 1 + __builtin_popcountll(fields & before_chain);
    words += 1 + words[0];
    CHECK(words[0] == PERF_SAMPLE_REGS_ABI_64);
    registers = words + 1;
    uint64_t copy_size = registers[20];
    stack = (const char *)(registers + 21);
    stack_bytes = copy_size ? registers[21 + copy_size / 8] : 0;
    depth = follows_trampoline = is_complete = 0;
    dwfl_getthread_frames(dwfl, 1, print_frame, NULL);
    puts(is_complete ? "whole" : "truncated");
}

static int no_debug_file(Dwfl_Module *module, void **data, const char *name, Dwarf_Addr base, const char *path,
                         const char *link, GElf_Word checksum, char **found)
{
    return -1;
}

int main(int argc, char **argv)
{
    static const Dwfl_Callbacks files = { .find_debuginfo = no_debug_file };
    static const Dwfl_Thread_Callbacks thread = {
        .next_thread = next_thread, .memory_read = read_stack, .set_initial_registers = set_registers
    };
    int file = open(argv[1], O_RDONLY);
    const char *bytes = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    CHECK(bytes != MAP_FAILED && (dwfl = dwfl_begin(&files)));
    const uint64_t *header = (const uint64_t *)bytes;
    const struct perf_event_attr *event = (const void *)(bytes + header[3]);
    CHECK(event->sample_regs_user == 0xff0fff);

    /* Read the mappings first, since records from different CPUs are not ordered. */
    for (int pass = 0; pass < 2; pass++) {
        const struct perf_event_header *record;
        for (uint64_t at = header[5]; at < header[5] + header[6]; at += record->size) {
            record = (const void *)(bytes + at);
            if (pass == 0 && record->type == PERF_RECORD_MMAP2 && !(record->misc & PERF_RECORD_MISC_MMAP_DATA))
                add_mapping((const uint64_t *)record);
            if (pass == 1 && record->type == PERF_RECORD_SAMPLE)
                print_sample((const uint64_t *)record, event->sample_type);
        }
        if (pass == 0)
            CHECK(dwfl_report_end(dwfl, NULL, NULL) == 0 && dwfl_attach_state(dwfl, NULL, 1, &thread, NULL));
    }
}
