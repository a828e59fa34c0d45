// SPDX-License-Identifier: GPL-2.0
/* x86-64 register access, user copies and kernel stack walk. arm64.c has the same interface. */

#include <asm/unwind.h>
#include <asm/vdso.h>

u64 sysprof_user_address_mask(void) { return U64_MAX; }

/*
 * Returns whether task_pt_regs() may be stale or partly written. Only an NMI can observe that, and
 * regs->sp shows it: the entry code starts on the user stack or a cpu_entry_area stack, then pushes
 * or copies the registers to the top of the task's stack. The exit code reverses this, and is
 * treated the same.
 */
static inline bool sysprof_arch_in_entry_code(struct pt_regs *regs)
{
	struct pt_regs *user = task_pt_regs(current);

	if (!in_nmi() || user_mode(regs))
		return false;
	/* SYSENTER loses ip and sp. The entry asm pushes zeros, which the C entry code replaces. */
	return regs->sp < PAGE_OFFSET || regs->sp >= CPU_ENTRY_AREA_BASE ||
	       (regs->sp > (unsigned long)user && regs->sp <= (unsigned long)(user + 1)) ||
	       (!user_64bit_mode(user) && (!user->ip || !user->sp));
}

/*
 * The 32-bit vDSO pushes bp, and uses the register to pass sp through SYSENTER or cx through
 * SYSCALL. The kernel reloads the real bp only after enabling IRQs, so an hrtimer can see this
 * state too.
 */
static noinline u64 sysprof_compat_bp(struct pt_regs *regs)
{
	const struct mm_struct *mm = current->mm;
	u32 bp;

	if (mm && mm->context.vdso_image && regs->orig_ax != -1 && (regs->bp == regs->sp || regs->bp == regs->cx) &&
	    regs->ip - (unsigned long)mm->context.vdso < mm->context.vdso_image->size)
		return sysprof_copy_from_user(&bp, regs->sp, sizeof(bp)) == sizeof(bp) ? bp : 0;
	return regs->bp;
}

static inline void sysprof_arch_task(struct pt_regs *regs, struct sysprof_task *out)
{
	out->ip = regs->ip;
	out->sp = regs->sp;
	out->bp = regs->bp;
	out->bx = regs->bx;
	out->thread_pointer = current->thread.fsbase;
	out->is_64_bit = user_64bit_mode(regs);
	if (unlikely(regs->cs == __USER32_CS))
		out->bp = sysprof_compat_bp(regs);
}

void sysprof_user_registers(u64 *out)
{
	const struct pt_regs *regs = task_pt_regs(current);
	const u64 values[] = {
		regs->ax, regs->bx, regs->cx, regs->dx, regs->si, regs->di, regs->bp, regs->sp, regs->ip,
		regs->r8, regs->r9, regs->r10, regs->r11, regs->r12, regs->r13, regs->r14, regs->r15,
	};

	memcpy(out, values, sizeof(values));
}

static inline unsigned int sysprof_arch_handler_hardirqs(void) { return 1; }
static inline unsigned long sysprof_arch_untagged(unsigned long address) { return address; }

/* Takes a leaf entry of any level. Linux's PAT maps PCD = PWT = 0 to write-back. */
static inline bool sysprof_arch_is_cacheable(u64 entry) { return !(entry & (_PAGE_PCD | _PAGE_PWT)); }

/* Returns the bytes copied, up to the first unreadable page. */
static inline unsigned long sysprof_arch_copy(void *to, unsigned long from, unsigned long size)
{
	return size - copy_from_user_nmi(to, (const void __user *)from, size);
}

static inline u64 sysprof_arch_mm_id(struct mm_struct *mm) { return mm->context.ctx_id; }

/* Follows perf_callchain_kernel(), which is not exported. Software events have partial pt_regs. */
unsigned long sysprof_kernel_stack(struct pt_regs *regs, u64 *out, unsigned long capacity, unsigned long max)
{
	struct unwind_state state;
	unsigned long count = 0, address;

	if (regs->flags & X86_EFLAGS_FIXED) {
		out[count++] = regs->ip;
		unwind_start(&state, current, regs, NULL);
	} else {
		unwind_start(&state, current, NULL, (void *)regs->sp);
	}
	for (; count < max && (address = unwind_get_return_address(&state)); unwind_next_frame(&state))
		out[count++] = address;
	return count;
}
