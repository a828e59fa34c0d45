/* A QEMU plugin that counts executions of each instruction between a workload's two marker NOPs
 * (clock.h), and writes them to DIR/counts.N for the Nth pair. Its one argument is dir=DIR. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Plugin API version 1, up to QEMU 8.2. Debian does not package its header. */
int qemu_plugin_version = 1;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t id, void *block));
size_t qemu_plugin_tb_n_insns(void *block);
void *qemu_plugin_tb_get_insn(void *block, size_t index);
uint64_t qemu_plugin_insn_vaddr(void *instruction);
size_t qemu_plugin_insn_size(void *instruction);
const void *qemu_plugin_insn_data(void *instruction);
void qemu_plugin_register_vcpu_insn_exec_inline(void *instruction, int operation, void *to, uint64_t amount);
void qemu_plugin_register_vcpu_insn_exec_cb(void *instruction, void (*)(unsigned cpu, void *), int flags, void *);

#define SLOT_BITS 23
static struct { uint64_t address, count; } slots[1 << SLOT_BITS];
static char *dir;

static uint64_t *count_of(uint64_t address)
{
    size_t slot = address * 0x9e3779b97f4a7c15 >> (64 - SLOT_BITS);
    while (slots[slot].address && slots[slot].address != address)
        slot = (slot + 1) % (1 << SLOT_BITS);
    slots[slot].address = address;
    return &slots[slot].count;
}

static void on_marker(unsigned cpu, void *unused)
{
    static int marks;
    char path[4096];
    snprintf(path, sizeof path, "%s/counts.%d", dir, marks++ / 2);
    FILE *file = fopen(path, "w");
    if (!file)
        perror(path), exit(1);
    for (size_t slot = 0; slot < 1 << SLOT_BITS; slot++)
        if (slots[slot].count) {
            fprintf(file, "%016lx %lu\n", slots[slot].address, slots[slot].count);
            slots[slot].count = 0;
        }
    fclose(file);
}

static void on_translation(uint64_t id, void *block)
{
    static const char mark[] = "\x0f\x1f\x80\x78\x56\x34\x12";
    for (size_t index = 0; index < qemu_plugin_tb_n_insns(block); index++) {
        void *instruction = qemu_plugin_tb_get_insn(block, index);
        uint64_t address = qemu_plugin_insn_vaddr(instruction);
        /* Only the workloads, which are not PIE, are mapped below 4 GB. */
        if (address >> 32)
            qemu_plugin_register_vcpu_insn_exec_inline(instruction, 0 /* add */, count_of(address), 1);
        else if (qemu_plugin_insn_size(instruction) == 7 && !memcmp(qemu_plugin_insn_data(instruction), mark, 7))
            qemu_plugin_register_vcpu_insn_exec_cb(instruction, on_marker, 0, NULL);
    }
}

int qemu_plugin_install(uint64_t id, void *info, int argc, char **argv)
{
    if (argc != 1 || !strchr(argv[0], '='))
        return 1;
    dir = strdup(strchr(argv[0], '=') + 1);
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
    return 0;
}
