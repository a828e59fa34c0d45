// SPDX-License-Identifier: GPL-2.0
/* Glue for readahead.rs: probes on the readahead tracepoints, and inode-to-path lookup. */

struct sysprof_file_read {
	struct inode *inode;
	u64 first_page, n_pages, file_bytes, device, ino;
	bool is_duplicate, stops_at_cached_page, may_take_spinlocks;
};

struct sysprof_probe {
	void (*file_read)(const void *probe, const void *read);
};

static void sysprof_file_read(const struct sysprof_probe *probe, struct inode *inode, pgoff_t index,
			      unsigned long pages, bool is_ra_order)
{
	const struct sysprof_file_read read = {
		.inode = inode,
		.first_page = index,
		.n_pages = pages,
		.file_bytes = i_size_read(inode),
		.device = new_encode_dev(inode->i_sb->s_dev),
		.ino = inode->i_ino,
		/* Without large folios, page_cache_ra_order() calls page_cache_ra_unbounded(). */
		.is_duplicate = is_ra_order && !mapping_large_folio_support(inode->i_mapping),
		.stops_at_cached_page = is_ra_order,
		/* Before Linux 7.0, probes run with preemption disabled. */
		.may_take_spinlocks = preemptible() || !IS_ENABLED(CONFIG_PREEMPT_RT),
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

int sysprof_probe_register(unsigned int index, void *probe)
{
	struct sysprof_tracepoint *wanted = &sysprof_tracepoints[index];

	for_each_kernel_tracepoint(sysprof_match_tracepoint, wanted);
	if (!wanted->found)
		return -EOPNOTSUPP;
	return tracepoint_probe_register(wanted->found, wanted->function, probe);
}

void sysprof_probe_unregister(unsigned int index, void *probe)
{
	tracepoint_probe_unregister(sysprof_tracepoints[index].found,
				    sysprof_tracepoints[index].function, probe);
}
#else
int sysprof_probe_register(unsigned int index, void *probe)
{
	(void)sysprof_tracepoints;
	return -EOPNOTSUPP;
}

void sysprof_probe_unregister(unsigned int index, void *probe) { }
#endif

void sysprof_probe_synchronize(void) { tracepoint_synchronize_unregister(); }

bool sysprof_page_cached(struct inode *inode, unsigned long index)
{
	void *entry = xa_load(&inode->i_mapping->i_pages, index);

	return entry && !xa_is_value(entry);
}

/*
 * Writes the path at the end of the buffer, and returns its start offset or an error.
 *
 * This takes no dentry reference. A final dput() would evict the parent directory under the read's
 * locks, and a read issued within the filesystem holds no mount, so umount would find the dentry
 * busy.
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
