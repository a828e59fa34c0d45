// SPDX-License-Identifier: GPL-2.0
/* Glue for hotplug.rs: the cpuhp callback, and the work item that it queues. */

struct sysprof_hotplug {
	struct hlist_node node;
	struct work_struct work;
	int state;
	void (*online)(const void *data, unsigned int cpu);
	const void *data;
	struct cpumask pending;
};

static int sysprof_hotplug_online(unsigned int cpu, struct hlist_node *node)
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
	return cpuhp_setup_state_multi(CPUHP_AP_ONLINE_DYN, "sysprof:online", sysprof_hotplug_online, NULL);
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
bool sysprof_cpu_online(unsigned int cpu) { return cpu < nr_cpu_ids && cpu_online(cpu); }
