// SPDX-License-Identifier: GPL-2.0
/*
 * Forwards to the parts of the kernel that have no Rust bindings. The Rust files beside this one
 * declare these functions and state their contracts; what to do with the results is decided there.
 */

#include <linux/cgroup.h>
#include <linux/cpuhotplug.h>
#include <linux/irq_work.h>
#include <linux/module.h>
#include <linux/pagemap.h>
#include <linux/perf_event.h>
#include <linux/poll.h>
#include <linux/proc_fs.h>
#include <linux/security.h>
#include <linux/tracepoint.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>
#include <asm/syscall.h>
#include <asm/unwind.h>

#ifndef CONFIG_X86_64
#error "the sysprof module supports x86-64 only; use the perf backend"
#endif
#ifndef CONFIG_PERF_EVENTS
#error "the sysprof module needs CONFIG_PERF_EVENTS"
#endif

/* Only Rust calls these, so there is no header. */
__diag_push();
__diag_ignore_all("-Wmissing-prototypes", "declared in Rust");
__diag_ignore_all("-Wmissing-declarations", "declared in Rust");

/* access.rs */

bool sysprof_perfmon_capable(void) { return perfmon_capable(); }
int sysprof_perf_allow_kernel(void) { return perf_allow_kernel(); }
int sysprof_locked_down(void) { return security_locked_down(LOCKDOWN_PERF); }

/* pages.rs */

void *sysprof_vmalloc_user(unsigned long size) { return vmalloc_user(size); }
void sysprof_vfree(void *start) { vfree(start); }
unsigned long sysprof_totalram_pages(void) { return totalram_pages(); }
unsigned long sysprof_available_pages(void) { return si_mem_available(); }

/* device.rs */

unsigned long sysprof_vma_pgoff(struct vm_area_struct *vma) { return vma->vm_pgoff; }
void sysprof_vma_set_ops(struct vm_area_struct *vma, const void *ops) { vma->vm_ops = ops; }
struct file *sysprof_fault_file(struct vm_fault *vmf) { return vmf->vma->vm_file; }
unsigned long sysprof_fault_pgoff(struct vm_fault *vmf) { return vmf->pgoff; }

void sysprof_fault_set_page(struct vm_fault *vmf, const void *address)
{
	vmf->page = vmalloc_to_page(address);
	get_page(vmf->page);
}

struct module *sysprof_this_module(void) { return THIS_MODULE; }
bool sysprof_module_get(void) { return try_module_get(THIS_MODULE); }
void sysprof_module_put(void) { module_put(THIS_MODULE); }

static struct proc_ops sysprof_proc_ops;

struct proc_dir_entry *sysprof_proc_create(const char *name, umode_t mode,
					   const struct file_operations *fops)
{
	sysprof_proc_ops.proc_open = fops->open;
	sysprof_proc_ops.proc_read = fops->read;
	sysprof_proc_ops.proc_poll = fops->poll;
	sysprof_proc_ops.proc_lseek = fops->llseek;
	sysprof_proc_ops.proc_release = fops->release;
	return proc_create(name, mode, NULL, &sysprof_proc_ops);
}

void sysprof_proc_remove(struct proc_dir_entry *entry) { proc_remove(entry); }

/* waker.rs */

struct sysprof_waker {
	struct irq_work work;
	wait_queue_head_t queue;
	struct rcu_head rcu;
};

static void sysprof_waker_run(struct irq_work *work)
{
	wake_up_interruptible_all(&container_of(work, struct sysprof_waker, work)->queue);
}

struct sysprof_waker *sysprof_waker_new(void)
{
	struct sysprof_waker *waker = kzalloc(sizeof(*waker), GFP_KERNEL);

	if (waker) {
		init_irq_work(&waker->work, sysprof_waker_run);
		init_waitqueue_head(&waker->queue);
	}
	return waker;
}

void sysprof_waker_wake(struct sysprof_waker *waker) { irq_work_queue(&waker->work); }

void sysprof_waker_poll_wait(struct sysprof_waker *waker, struct file *file, poll_table *table)
{
	poll_wait(file, &waker->queue, table);
}

void sysprof_waker_free(struct sysprof_waker *waker)
{
	/*
	 * The work can be running on two CPUs at once, and the first to finish ends the wait. The
	 * other is in an interrupt, or under RCU on PREEMPT_RT; unloading waits for a grace period too.
	 */
	irq_work_sync(&waker->work);
	kfree_rcu(waker, rcu);
}

/* spinlock.rs */

raw_spinlock_t *sysprof_lock_new(void)
{
	raw_spinlock_t *lock = kzalloc(sizeof(*lock), GFP_KERNEL);

	if (lock)
		raw_spin_lock_init(lock);
	return lock;
}

unsigned long sysprof_lock(raw_spinlock_t *lock)
{
	unsigned long flags;

	raw_spin_lock_irqsave(lock, flags);
	return flags;
}

void sysprof_unlock(raw_spinlock_t *lock, unsigned long flags)
{
	raw_spin_unlock_irqrestore(lock, flags);
}

/* target.rs */

struct task_struct *sysprof_task_get(int tid, struct pid_namespace *ns)
{
	guard(rcu)();
	return get_pid_task(find_pid_ns(tid, ns), PIDTYPE_PID);
}

void sysprof_task_put(struct task_struct *task) { put_task_struct(task); }

#ifdef CONFIG_CGROUPS
struct cgroup *sysprof_cgroup_get(int fd) { return cgroup_get_from_fd(fd); }
void sysprof_cgroup_put(struct cgroup *cgroup) { cgroup_put(cgroup); }
#else
struct cgroup *sysprof_cgroup_get(int fd) { return ERR_PTR(-EOPNOTSUPP); }
void sysprof_cgroup_put(struct cgroup *cgroup) { }
#endif

bool sysprof_current_under_cgroup(struct cgroup *cgroup)
{
	guard(rcu)();
	return task_under_cgroup_hierarchy(current, cgroup);
}

/* context.rs */

struct sysprof_task {
	u64 ip, sp, bp, bx;
	u64 start_stack, fs_base;
	s32 pid, tid;
	bool is_user_task, in_execve, is_64_bit, in_syscall;
};

void sysprof_current_task(struct pid_namespace *ns, struct sysprof_task *out)
{
	struct task_struct *task = current;
	struct pt_regs *regs = task_pt_regs(task);

	out->ip = regs->ip;
	out->sp = regs->sp;
	out->bp = regs->bp;
	out->bx = regs->bx;
	out->start_stack = task->mm ? task->mm->start_stack : 0;
	out->fs_base = task->thread.fsbase;
	out->is_user_task = is_user_task(task);
	out->in_execve = task->in_execve;
	out->is_64_bit = user_64bit_mode(regs);
	out->in_syscall = syscall_get_nr(task, regs) != -1;
	/* A struct pid is freed through RCU, which cannot happen while interrupts are off. */
	out->pid = pid_nr_ns(READ_ONCE(task->signal->pids[PIDTYPE_TGID]), ns);
	out->tid = pid_nr_ns(READ_ONCE(task->thread_pid), ns);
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

/* Returns the bytes copied. A range that reaches past the user's half would be refused whole. */
unsigned long sysprof_copy_from_user(void *to, unsigned long from, unsigned long size)
{
	const unsigned long limit = TASK_SIZE_MAX;

	if (from >= limit)
		return 0;
	size = min(size, limit - from);
	return size - copy_from_user_nmi(to, (const void __user *)from, size);
}

/* counter.rs */

struct sysprof_overflow {
	struct perf_event *event;
	struct pt_regs *regs;
	u64 period, address;
	bool in_kernel, throttled;
};

struct sysprof_callback {
	void (*overflow)(const void *callback, const void *overflow);
};

static void sysprof_overflow(struct perf_event *event, struct perf_sample_data *data,
			     struct pt_regs *regs)
{
	const struct sysprof_callback *callback = event->overflow_handler_context;
	const struct sysprof_overflow overflow = {
		.event = event,
		.regs = regs,
		.period = data->period,
		.address = data->sample_flags & PERF_SAMPLE_ADDR ? data->addr : 0,
		.in_kernel = !user_mode(regs),
		/* MAX_INTERRUPTS, which is private to perf's core. */
		.throttled = event->hw.interrupts == ~0ULL,
	};

	callback->overflow(callback, &overflow);
}

struct sysprof_counter_attr {
	u64 config, period;
	u32 type;
	bool freq, inherit, on_exec;
};

struct perf_event *sysprof_counter_new(const struct sysprof_counter_attr *wanted, int cpu,
				       struct task_struct *task, void *callback)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = wanted->type,
		.config = wanted->config,
		.sample_period = wanted->period,
		.freq = wanted->freq,
		.inherit = wanted->inherit,
		.disabled = wanted->on_exec,
		.enable_on_exec = wanted->on_exec,
		.exclude_guest = 1,
		/* An idle CPU has no tick, without which perf takes any rate for too high. */
		.exclude_idle = 1,
	};

	return perf_event_create_kernel_counter(&attr, cpu, task, sysprof_overflow, callback);
}

void sysprof_counter_free(struct perf_event *event) { perf_event_release_kernel(event); }
void sysprof_counter_set_period(struct perf_event *event, u64 ns) { event->hw.sample_period = ns; }

bool sysprof_current_has_counter(const void *callback)
{
	struct perf_event_context *context;
	struct perf_event *event;

	/* A context switch may trade this task's context for a relative's. */
	guard(preempt)();
	guard(rcu)();
	context = rcu_dereference(current->perf_event_ctxp);
	if (!context)
		return false;
	list_for_each_entry_rcu(event, &context->event_list, event_entry)
		if (event->overflow_handler_context == callback)
			return READ_ONCE(event->state) >= PERF_EVENT_STATE_INACTIVE;
	return false;
}

/* As perf_callchain_kernel(), which is not exported. Software events have only some registers. */
unsigned long sysprof_kernel_stack(struct pt_regs *regs, u64 *out, unsigned long room)
{
	struct unwind_state state;
	unsigned long count = 0, address;

	if (regs->flags & X86_EFLAGS_FIXED) {
		out[count++] = regs->ip;
		unwind_start(&state, current, regs, NULL);
	} else {
		unwind_start(&state, current, NULL, (void *)regs->sp);
	}
	for (; count < room && (address = unwind_get_return_address(&state)); unwind_next_frame(&state))
		out[count++] = address;
	return count;
}

/* hotplug.rs */

struct sysprof_hotplug {
	struct hlist_node node;
	struct work_struct work;
	int state;
	void (*online)(const void *data, unsigned int cpu);
	const void *data;
	struct cpumask pending;
};

static int sysprof_cpu_online(unsigned int cpu, struct hlist_node *node)
{
	struct sysprof_hotplug *hotplug = container_of(node, struct sysprof_hotplug, node);

	cpumask_set_cpu(cpu, &hotplug->pending);
	queue_work(system_highpri_wq, &hotplug->work);
	return 0;
}

static void sysprof_hotplug_run(struct work_struct *work)
{
	struct sysprof_hotplug *hotplug = container_of(work, struct sysprof_hotplug, work);
	unsigned int cpu;

	for_each_possible_cpu(cpu)
		if (cpumask_test_and_clear_cpu(cpu, &hotplug->pending))
			hotplug->online(hotplug->data, cpu);
}

int sysprof_hotplug_setup(void)
{
	return cpuhp_setup_state_multi(CPUHP_AP_ONLINE_DYN, "sysprof:online", sysprof_cpu_online, NULL);
}

void sysprof_hotplug_remove(int state) { cpuhp_remove_multi_state(state); }

struct sysprof_hotplug *sysprof_hotplug_watch(int state, void (*online)(const void *, unsigned int),
					      const void *data)
{
	struct sysprof_hotplug *hotplug = kzalloc(sizeof(*hotplug), GFP_KERNEL);
	int error;

	if (!hotplug)
		return ERR_PTR(-ENOMEM);
	INIT_WORK(&hotplug->work, sysprof_hotplug_run);
	hotplug->state = state;
	hotplug->online = online;
	hotplug->data = data;
	error = cpuhp_state_add_instance_nocalls(state, &hotplug->node);
	if (!error)
		return hotplug;
	kfree(hotplug);
	return ERR_PTR(error);
}

void sysprof_hotplug_unwatch(struct sysprof_hotplug *hotplug)
{
	cpuhp_state_remove_instance_nocalls(hotplug->state, &hotplug->node);
	cancel_work_sync(&hotplug->work);
	kfree(hotplug);
}

bool sysprof_cpu_possible(unsigned int cpu) { return cpu < nr_cpu_ids && cpu_possible(cpu); }

/* readahead.rs */

struct sysprof_file_read {
	struct inode *inode;
	u64 first_page, n_pages, file_bytes, device, number;
	bool repeated, ends_at_cached, may_sleep;
};

struct sysprof_probe {
	void (*file_read)(const void *probe, const void *read);
};

static void sysprof_file_read(const struct sysprof_probe *probe, struct inode *inode, pgoff_t index,
			      unsigned long pages, bool by_order)
{
	const struct sysprof_file_read read = {
		.inode = inode,
		.first_page = index,
		.n_pages = pages,
		.file_bytes = i_size_read(inode),
		.device = new_encode_dev(inode->i_sb->s_dev),
		.number = inode->i_ino,
		/* What page_cache_ra_order() cannot add, it hands to page_cache_ra_unbounded(). */
		.repeated = by_order && !mapping_large_folio_support(inode->i_mapping),
		.ends_at_cached = by_order,
		.may_sleep = preemptible() || !IS_ENABLED(CONFIG_PREEMPT_COUNT),
	};

	probe->file_read(probe, &read);
}

static void sysprof_ra_unbounded(void *probe, struct inode *inode, pgoff_t index,
				 unsigned long nr_to_read, unsigned long lookahead_size)
{
	sysprof_file_read(probe, inode, index, nr_to_read, false);
}

static void sysprof_ra_order(void *probe, struct inode *inode, pgoff_t index,
			     struct file_ra_state *ra)
{
	sysprof_file_read(probe, inode, index, ra->size, true);
}

static struct sysprof_tracepoint {
	const char *name;
	void *function;
	struct tracepoint *found;
} sysprof_tracepoints[] = {
	{ "page_cache_ra_unbounded", sysprof_ra_unbounded },
	{ "page_cache_ra_order", sysprof_ra_order },
};

#ifdef CONFIG_TRACEPOINTS
static void sysprof_match_tracepoint(struct tracepoint *tracepoint, void *wanted)
{
	if (!strcmp(tracepoint->name, ((struct sysprof_tracepoint *)wanted)->name))
		WRITE_ONCE(((struct sysprof_tracepoint *)wanted)->found, tracepoint);
}

int sysprof_probe_register(unsigned int which, void *probe)
{
	struct sysprof_tracepoint *wanted = &sysprof_tracepoints[which];

	for_each_kernel_tracepoint(sysprof_match_tracepoint, wanted);
	if (!wanted->found)
		return -EOPNOTSUPP;
	return tracepoint_probe_register(wanted->found, wanted->function, probe);
}

void sysprof_probe_unregister(unsigned int which, void *probe)
{
	tracepoint_probe_unregister(sysprof_tracepoints[which].found,
				    sysprof_tracepoints[which].function, probe);
}
#else
int sysprof_probe_register(unsigned int which, void *probe)
{
	(void)sysprof_tracepoints;
	return -EOPNOTSUPP;
}

void sysprof_probe_unregister(unsigned int which, void *probe) { }
#endif

void sysprof_probe_synchronize(void) { tracepoint_synchronize_unregister(); }

bool sysprof_page_cached(struct inode *inode, unsigned long index)
{
	void *entry = xa_load(&inode->i_mapping->i_pages, index);

	return entry && !xa_is_value(entry);
}

/*
 * Writes the path so that it ends with the buffer, and returns its start or an error.
 *
 * This takes no reference to the name. The last one to be put would evict its folder, under the
 * locks of a read; and a reader inside the filesystem holds no mount, so umount would find it busy.
 */
long sysprof_inode_path(struct inode *inode, char *buffer, int size)
{
	struct dentry *alias, *dentry = NULL;
	char *path;

	guard(rcu)();
	scoped_guard(spinlock, &inode->i_lock) {
		for_each_alias(alias, inode) {
			if (READ_ONCE(alias->d_flags) & DCACHE_NORCU)
				continue;
			dentry = alias;
			if (!d_unhashed(alias))
				break;
		}
	}
	if (!dentry)
		return -ENOENT;
	path = dentry_path_raw(dentry, buffer, size);
	return IS_ERR(path) ? PTR_ERR(path) : path - buffer;
}

__diag_pop();
