// SPDX-License-Identifier: GPL-2.0
/* Glue for counter.rs: in-kernel perf events, and searching the current task's events. */

/* MAX_INTERRUPTS, which is private to perf's core. */
#define SYSPROF_THROTTLED (~0ULL)

struct sysprof_overflow {
	struct perf_event *event;
	struct pt_regs *regs;
	u64 period, data_address;
	bool in_kernel, throttled, is_idle, in_entry_code, in_guest;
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
		.data_address = data->sample_flags & PERF_SAMPLE_ADDR ? data->addr : 0,
		.in_kernel = !user_mode(regs),
		.throttled = event->hw.interrupts == SYSPROF_THROTTLED,
		.is_idle = is_idle_task(current),
		.in_entry_code = sysprof_arch_in_entry_code(regs),
		/* perf_guest_state() is not exported. Tick accounting uses this flag too. */
		.in_guest = current->flags & PF_VCPU && !event->attr.exclude_guest,
	};

	sysprof_guard_overflow();
	callback->overflow(callback, &overflow);
}

struct sysprof_counter_attr {
	u64 config, period;
	u32 kind;
	bool is_frequency, inherit, enable_on_exec, samples_idle;
};

struct perf_event *sysprof_counter_new(const struct sysprof_counter_attr *request, int cpu,
				       struct task_struct *task, void *callback)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = request->kind,
		.config = request->config,
		.sample_period = request->period,
		.freq = request->is_frequency,
		.inherit = request->inherit,
		.disabled = request->enable_on_exec,
		.enable_on_exec = request->enable_on_exec,
		/* KVM's mediated PMU cannot coexist with hardware events that count in guests. */
		.exclude_guest = request->kind != PERF_TYPE_SOFTWARE,
		/* Arm PMUs reject exclude_idle, and x86 PMUs ignore it. */
		.exclude_idle = request->kind == PERF_TYPE_SOFTWARE && !request->samples_idle,
	};

	return perf_event_create_kernel_counter(&attr, cpu, task, sysprof_overflow, callback);
}

/* Sends an IPI for the event and for each inherited event, if it is running. */
void sysprof_counter_times(struct perf_event *event, u64 *enabled, u64 *running)
{
	perf_event_read_value(event, enabled, running);
}

void sysprof_counter_free(struct perf_event *event) { perf_event_release_kernel(event); }
void sysprof_counter_set_period(struct perf_event *event, u64 ns) { event->hw.sample_period = ns; }

void sysprof_counter_reset_throttle(struct perf_event *event)
{
	if (event->hw.interrupts != SYSPROF_THROTTLED)
		event->hw.interrupts = 0;
}

bool sysprof_current_has_counter(const void *callback)
{
	struct perf_event_context *context;
	struct perf_event *event;

	/* A context switch may swap this task's perf context with a related task's. */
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
