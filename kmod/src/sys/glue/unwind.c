// SPDX-License-Identifier: GPL-2.0
/* Glue for the table unwinder (mm.rs, pinned.rs): lockless VMA lookup and inode pinning. */

struct sysprof_mm_state {
	u64 id;
	u32 lock_seq;
};

struct sysprof_vma {
	u64 start, end, file_offset, inode;
	bool is_executable, is_vdso;
};

struct sysprof_time {
	s64 seconds;
	u32 nanoseconds;
};

#ifdef SYSPROF_UNWIND
u64 sysprof_random(void) { return get_random_u64(); }

void sysprof_current_mm_state(struct sysprof_mm_state *out)
{
	struct mm_struct *mm = current->mm;

	if (mm) {
		out->id = sysprof_arch_mm_id(mm);
		out->lock_seq = raw_read_seqcount(&mm->mm_lock_seq);
	}
}

/*
 * Follows find_active_uprobe_speculative(). VMAs and files are SLAB_TYPESAFE_BY_RCU, so either may
 * be reused while it is read; the seqcount retry then discards the result. If this interrupted a
 * writer, the seqcount is odd and the half-updated maple tree is never entered.
 */
bool sysprof_find_vma(unsigned long address, unsigned int lock_seq, struct sysprof_vma *out)
{
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;
	struct file *file;
	unsigned int current_seq;

	guard(rcu)();
	if (!mm || !mmap_lock_speculate_try_begin(mm, &current_seq) || current_seq != lock_seq)
		return false;
	vma = vma_lookup(mm, address);
	if (vma) {
		file = READ_ONCE(vma->vm_file);
		out->start = READ_ONCE(vma->vm_start);
		out->end = READ_ONCE(vma->vm_end);
		out->file_offset = file ? READ_ONCE(vma->vm_pgoff) << PAGE_SHIFT : 0;
		out->inode = file ? (unsigned long)READ_ONCE(file->f_inode) : 0;
		out->is_executable = data_race(vma->vm_flags) & VM_EXEC;
		out->is_vdso = !file && out->start == (unsigned long)READ_ONCE(mm->context.vdso);
	}
	return !mmap_lock_speculate_retry(mm, lock_seq);
}

/* An inode may be held only while its filesystem is mounted, which the path reference ensures. */
struct sysprof_pin {
	struct path path;
	struct inode *inode;
};

struct sysprof_pin *sysprof_pin(int fd)
{
	struct sysprof_pin *pin;
	CLASS(fd, opened)(fd);

	if (fd_empty(opened) || !(fd_file(opened)->f_mode & FMODE_READ))
		return ERR_PTR(-EBADF);
	if (!S_ISREG(file_inode(fd_file(opened))->i_mode))
		return ERR_PTR(-EINVAL);
	pin = kzalloc(sizeof(*pin), GFP_KERNEL);
	if (pin) {
		pin->path = fd_file(opened)->f_path;
		path_get(&pin->path);
		pin->inode = d_real_inode(pin->path.dentry);
		ihold(pin->inode);
	}
	return pin;
}

void sysprof_unpin(struct sysprof_pin *pin)
{
	iput(pin->inode);
	path_put(&pin->path);
	kfree(pin);
}

static struct sysprof_time sysprof_time(struct timespec64 time)
{
	return (struct sysprof_time){ time.tv_sec, time.tv_nsec };
}

u64 sysprof_pin_inode(struct sysprof_pin *pin) { return (unsigned long)pin->inode; }
u64 sysprof_pin_bytes(struct sysprof_pin *pin) { return i_size_read(pin->inode); }

/* A memfd's original descriptor does not count as a writer, but its writable mappings do. */
bool sysprof_pin_has_writer(struct sysprof_pin *pin)
{
	return inode_is_open_for_write(pin->inode) || mapping_writably_mapped(pin->inode->i_mapping);
}

struct sysprof_time sysprof_pin_ctime(struct sysprof_pin *pin)
{
	return sysprof_time(inode_get_ctime(pin->inode));
}

struct sysprof_time sysprof_pin_next_ctime(struct sysprof_pin *pin)
{
	return sysprof_time(current_time(pin->inode));
}

int sysprof_pin_stat_ctime(struct sysprof_pin *pin, struct sysprof_time *out)
{
	struct kstat stat;
	int error = vfs_getattr(&pin->path, &stat, STATX_CTIME, AT_STATX_SYNC_AS_STAT);

	if (!error)
		*out = sysprof_time(stat.ctime);
	return error;
}
#endif
