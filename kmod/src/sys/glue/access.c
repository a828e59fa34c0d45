// SPDX-License-Identifier: GPL-2.0
/* Glue for access.rs: capability, lockdown and task credential checks. */

bool sysprof_perfmon_capable(void) { return perfmon_capable(); }
int sysprof_perf_allow_kernel(void) { return perf_allow_kernel(); }
int sysprof_locked_down(void) { return security_locked_down(LOCKDOWN_PERF); }
bool sysprof_ptrace_capable(void) { return ns_capable_noaudit(&init_user_ns, CAP_SYS_PTRACE); }
u32 sysprof_current_uid(void) { return __kuid_val(current_uid()); }
u32 sysprof_current_gid(void) { return __kgid_val(current_gid()); }

u64 sysprof_current_capabilities(void)
{
	return current_user_ns() == &init_user_ns ? current_cred()->cap_permitted.val : 0;
}

/*
 * Returns whether these credentials could ptrace the current task, following __ptrace_may_access()
 * and commoncap. Uses the real cred, because overlayfs overrides a task's cred with its mounter's.
 */
bool sysprof_may_ptrace_current(u32 user, u32 group, u64 capabilities)
{
	const struct cred *cred = current_real_cred();
	const struct user_namespace *ns = cred->user_ns;
	const kuid_t uid = KUIDT_INIT(user);
	const kgid_t gid = KGIDT_INIT(group);

	while (ns->level > 1)
		ns = ns->parent;
	guard(rcu)();
	return uid_eq(cred->uid, uid) && uid_eq(cred->euid, uid) && uid_eq(cred->suid, uid) &&
	       gid_eq(cred->gid, gid) && gid_eq(cred->egid, gid) && gid_eq(cred->sgid, gid) &&
	       (ns->level ? uid_eq(ns->owner, uid) : !(cred->cap_permitted.val & ~capabilities)) &&
	       sysprof_is_dumpable();
}
