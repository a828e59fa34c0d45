// SPDX-License-Identifier: GPL-2.0
/* arm64 register access, user copies and kernel stack walk. x86.c has the same interface. */

#include <linux/stacktrace.h>
#include <asm/irq_regs.h>

#ifndef CONFIG_STACKTRACE
#error "on arm64 the sysprof module needs CONFIG_STACKTRACE"
#endif

/* Pointer authentication stores its code (PAC) in the bits above this mask. */
u64 sysprof_user_address_mask(void) { return TASK_SIZE_64 - 1; }

/* Only an NMI taken with IRQs disabled can interrupt a context switch. */
static bool sysprof_is_nmi_with_irqs_off(void)
{
	return in_nmi() && (!get_irq_regs() || regs_irqs_disabled(get_irq_regs()));
}

/*
 * Returns the overflow handler's own share of hardirq_count(). A pseudo-NMI taken with IRQs enabled
 * enters as an IRQ first, so it counts twice.
 */
static inline unsigned int sysprof_arch_handler_hardirqs(void)
{
	return in_nmi() && !sysprof_is_nmi_with_irqs_off() ? 2 : 1;
}

/* The kernel's entry code masks even pseudo-NMIs until task_pt_regs() is complete. */
static inline bool sysprof_arch_in_entry_code(struct pt_regs *regs) { return false; }

/*
 * AArch32 has several frame layouts and no way to tell them apart, so it gets no frame pointer.
 * User space writes tpidr_el0 directly, and the task's copy is updated only on a context switch.
 * During a switch, that copy is correct and the register may already be the next task's.
 */
static inline void sysprof_arch_task(struct pt_regs *regs, struct sysprof_task *out)
{
	const bool is_64_bit = !compat_user_mode(regs);

	out->ip = regs->pc;
	out->sp = user_stack_pointer(regs);
	out->bp = is_64_bit ? regs->regs[29] : 0;
	/* The ABI stores the link register in bx. */
	out->bx = is_64_bit ? regs->regs[30] : regs->compat_lr;
	out->thread_pointer = is_64_bit && !sysprof_is_nmi_with_irqs_off() ?
		read_sysreg(tpidr_el0) : current->thread.uw.tp_value;
	out->is_64_bit = is_64_bit;
}

void sysprof_user_registers(u64 *out)
{
	struct pt_regs *regs = task_pt_regs(current);

	memcpy(out, regs->regs, sizeof(regs->regs));
	out[31] = user_stack_pointer(regs);
	out[32] = regs->pc;
	if (compat_user_mode(regs)) {
		out[15] = regs->pc;
		out[30] = regs->compat_lr;
	}
}

/*
 * A context switch changes the page tables before `current`, and an NMI can arrive in between (x86
 * has nmi_uaccess_okay() for this). With software PAN, each copy loads the task's own page tables,
 * but under an ASID that the task may just have lost.
 */
static bool sysprof_current_pgd_is_loaded(void)
{
	const u64 address_bits = GENMASK_ULL(47, 1);
	struct mm_struct *mm = current->mm;

	if (!mm)
		return false;
	if (system_uses_ttbr0_pan())
		return !sysprof_is_nmi_with_irqs_off();
	return !((read_sysreg(ttbr0_el1) ^ phys_to_ttbr(virt_to_phys(mm->pgd))) & address_bits);
}

static inline unsigned long sysprof_arch_untagged(unsigned long address) { return untagged_addr(address); }

/* Takes a leaf page table entry of any level. */
static inline bool sysprof_arch_is_cacheable(u64 entry)
{
	const u64 type = entry & PTE_ATTRINDX_MASK;

	return type == PTE_ATTRINDX(MT_NORMAL) || type == PTE_ATTRINDX(MT_NORMAL_TAGGED);
}

/* PSTATE.TCO, which disables MTE tag checks while set. */
#define SYSPROF_TCO sys_reg(3, 3, 4, 2, 7)

/*
 * Returns the bytes copied, up to the first unreadable page. Copies page by page, because a
 * faulting copy may stop before it reaches the faulting page.
 */
static inline unsigned long sysprof_arch_copy(void *to, unsigned long from, unsigned long size)
{
	unsigned long done = 0, tco = 0;

	if (!sysprof_current_pgd_is_loaded())
		return 0;
	if (system_supports_mte()) {
		tco = read_sysreg_s(SYSPROF_TCO);
		write_sysreg_s(PSR_TCO_BIT, SYSPROF_TCO);
	}
	while (done < size) {
		const unsigned long part = min(size - done, PAGE_SIZE - offset_in_page(from + done));

		if (copy_from_user_nofault(to + done, (const void __user *)(from + done), part))
			break;
		done += part;
	}
	if (system_supports_mte())
		write_sysreg_s(tco, SYSPROF_TCO);
	return done;
}

/* The ASID and its generation. An ASID is never reused within a generation. */
static inline u64 sysprof_arch_mm_id(struct mm_struct *mm) { return atomic64_read(&mm->context.id); }

/*
 * The only exported unwinder starts at its caller, so skip the overflow handler's own frames by
 * searching for regs->pc. For an IRQ the walk contains that address as the interrupted pc, and for
 * a software event as a return address.
 */
unsigned long sysprof_kernel_stack(struct pt_regs *regs, u64 *out, unsigned long capacity, unsigned long max)
{
	const unsigned long walked = stack_trace_save((unsigned long *)out, capacity, 0);
	unsigned long first = 0, count;

	while (first < walked && out[first] != regs->pc)
		first++;
	count = clamp(walked - first, 1UL, max);
	out[0] = regs->pc;
	for (unsigned long index = 1; index < walked; index++)
		out[index] = index < count ? out[first + index] : 0;
	return count;
}
