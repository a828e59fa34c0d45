// SPDX-License-Identifier: GPL-2.0
/* Glue for target.rs: references to the tasks and the cgroup that are being profiled. */

bool sysprof_pid_ns_is_initial(struct pid_namespace *ns) { return ns->level == 0; }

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
