// SPDX-License-Identifier: GPL-2.0
/* All that the other C files need to know of x86-64. arm64.c has the same functions. */

#include <asm/unwind.h>
#include <asm/vdso.h>

u64 sysprof_user_address_mask(void) { return U64_MAX; }

/*
 * Whether task_pt_regs() may be stale or half written in a sample with these registers. Only an NMI
 * can see that, and its stack pointer tells: the entry code starts on the user's stack or on one in the
 * cpu_entry_area, and then pushes or copies the registers to the top of the task's. The exit code goes
 * the same way back, and is not told apart.
 */
static inline bool sysprof_arch_in_entry(struct pt_regs *regs)
{
	struct pt_regs *user = task_pt_regs(current);

	if (!in_nmi() || user_mode(regs))
		return false;
	/* SYSENTER loses ip and sp, and the entry code pushes zeros for its C half to replace. */
	return regs->sp < PAGE_OFFSET || regs->sp >= CPU_ENTRY_AREA_BASE ||
	       (regs->sp > (unsigned long)user && regs->sp <= (unsigned long)(user + 1)) ||
	       (!user_64bit_mode(user) && (!user->ip || !user->sp));
}

/*
 * The 32-bit vDSO pushes bp, and uses the register to carry sp through SYSENTER or cx through SYSCALL.
 * The kernel fetches it back only once interrupts are on, so a timer sees that state too.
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

static inline unsigned int sysprof_arch_own_hardirqs(void) { return 1; }
static inline unsigned long sysprof_arch_untagged(unsigned long address) { return address; }

/* Of a leaf entry at any level. Linux's PAT has write-back wherever these two bits are clear. */
static inline bool sysprof_arch_is_cacheable(u64 entry) { return !(entry & (_PAGE_PCD | _PAGE_PWT)); }

/* Returns the bytes copied: all that lie before the first page that cannot be read. */
static inline unsigned long sysprof_arch_copy(void *to, unsigned long from, unsigned long size)
{
	return size - copy_from_user_nmi(to, (const void __user *)from, size);
}

static inline u64 sysprof_arch_space_id(struct mm_struct *mm) { return mm->context.ctx_id; }

/* As perf_callchain_kernel(), which is not exported. Software events have only some registers. */
unsigned long sysprof_kernel_stack(struct pt_regs *regs, u64 *out, unsigned long room, unsigned long most)
{
	struct unwind_state state;
	unsigned long count = 0, address;

	if (regs->flags & X86_EFLAGS_FIXED) {
		out[count++] = regs->ip;
		unwind_start(&state, current, regs, NULL);
	} else {
		unwind_start(&state, current, NULL, (void *)regs->sp);
	}
	for (; count < most && (address = unwind_get_return_address(&state)); unwind_next_frame(&state))
		out[count++] = address;
	return count;
}
