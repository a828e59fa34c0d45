// SPDX-License-Identifier: GPL-2.0
/* Glue for context.rs: the interrupted task and its pt_regs. */

struct sysprof_task {
	u64 ip, sp, bp, bx; /* On arm64, bp is x29 and bx is the link register. */
	u64 start_stack, thread_pointer;
	s32 pid, tid;
	bool has_user_regs, has_uretprobes, is_64_bit, in_syscall;
};

unsigned long sysprof_copy_from_user(void *to, unsigned long from, unsigned long size);

#if defined(CONFIG_X86_64)
#include "x86.c"
#elif defined(CONFIG_ARM64)
#include "arm64.c"
#else
#error "the sysprof module supports x86-64 and arm64 only; use the perf backend"
#endif

/* A struct pid is freed through RCU, so it stays valid while IRQs are disabled. */
static noinline void sysprof_current_ids(struct pid_namespace *ns, struct sysprof_task *out)
{
	out->pid = pid_nr_ns(READ_ONCE(current->signal->pids[PIDTYPE_TGID]), ns);
	out->tid = pid_nr_ns(READ_ONCE(current->thread_pid), ns);
}

void sysprof_current_task(struct pid_namespace *ns, struct sysprof_task *out)
{
	struct task_struct *task = current;
	struct pt_regs *regs = task_pt_regs(task);

	sysprof_arch_task(regs, out);
	out->start_stack = task->mm ? task->mm->start_stack : 0;
	out->has_user_regs = is_user_task(task) && !task->in_execve;
	out->has_uretprobes = sysprof_first_return_instance();
	out->in_syscall = syscall_get_nr(task, regs) != -1;
	if (likely(!ns->level)) {
		/* task_struct caches its initial-namespace IDs, even after releasing them. */
		bool has_ids = READ_ONCE(task->thread_pid);

		out->pid = has_ids ? task->tgid : 0;
		out->tid = has_ids ? task->pid : 0;
	} else {
		sysprof_current_ids(ns, out);
	}
}

/* hardirq_count() includes the hrtimer or NMI that runs this overflow handler, so discount it. */
bool sysprof_in_nested_irq(void)
{
	return in_serving_softirq() ||
	       hardirq_count() > sysprof_arch_handler_hardirqs() * HARDIRQ_OFFSET;
}

u64 sysprof_now(void) { return ktime_get_mono_fast_ns(); }
unsigned int sysprof_cpu(void) { return smp_processor_id(); }
void sysprof_irq_restore(unsigned long flags) { local_irq_restore(flags); }

unsigned long sysprof_irq_save(void)
{
	unsigned long flags;

	local_irq_save(flags);
	return flags;
}
