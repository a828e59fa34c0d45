/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Layouts of the structs that both C and Rust declare: STRUCT(name, size) and FIELD(name, field,
 * offset, size). glue.c and layout.rs check them, so a mismatch on either side fails the build. The
 * Rust declarations in this directory document the fields.
 */

STRUCT(task, 64)
FIELD(task, ip, 0, 8)
FIELD(task, sp, 8, 8)
FIELD(task, bp, 16, 8)
FIELD(task, bx, 24, 8) /* the link register on arm64 */
FIELD(task, start_stack, 32, 8)
FIELD(task, thread_pointer, 40, 8)
FIELD(task, pid, 48, 4)
FIELD(task, tid, 52, 4)
FIELD(task, has_user_regs, 56, 1)
FIELD(task, has_uretprobes, 57, 1)
FIELD(task, is_64_bit, 58, 1)
FIELD(task, in_syscall, 59, 1)

/* A call with a uretprobe that has not returned yet. */
STRUCT(return_instance, 16)
FIELD(return_instance, entry_sp, 0, 8)
FIELD(return_instance, return_address, 8, 8)

/* A perf counter overflow. */
STRUCT(overflow, 40)
FIELD(overflow, event, 0, 8)
FIELD(overflow, regs, 8, 8)
FIELD(overflow, period, 16, 8)
FIELD(overflow, data_address, 24, 8)
FIELD(overflow, in_kernel, 32, 1)
FIELD(overflow, throttled, 33, 1)
FIELD(overflow, is_idle, 34, 1)
FIELD(overflow, in_entry_code, 35, 1)
FIELD(overflow, in_guest, 36, 1)

STRUCT(callback, 8)
FIELD(callback, overflow, 0, 8)

STRUCT(counter_attr, 24)
FIELD(counter_attr, config, 0, 8)
FIELD(counter_attr, period, 8, 8)
FIELD(counter_attr, kind, 16, 4)
FIELD(counter_attr, is_frequency, 20, 1)
FIELD(counter_attr, inherit, 21, 1)
FIELD(counter_attr, enable_on_exec, 22, 1)
FIELD(counter_attr, samples_idle, 23, 1)

/* A readahead. is_duplicate: another tracepoint hit reports the same pages. */
STRUCT(file_read, 56)
FIELD(file_read, inode, 0, 8)
FIELD(file_read, first_page, 8, 8)
FIELD(file_read, n_pages, 16, 8)
FIELD(file_read, file_bytes, 24, 8)
FIELD(file_read, device, 32, 8)
FIELD(file_read, ino, 40, 8)
FIELD(file_read, is_duplicate, 48, 1)
FIELD(file_read, stops_at_cached_page, 49, 1)
FIELD(file_read, may_take_spinlocks, 50, 1)

STRUCT(probe, 8)
FIELD(probe, file_read, 0, 8)

STRUCT(mm_state, 16)
FIELD(mm_state, id, 0, 8)
FIELD(mm_state, lock_seq, 8, 4)

STRUCT(vma, 40)
FIELD(vma, start, 0, 8)
FIELD(vma, end, 8, 8)
FIELD(vma, file_offset, 16, 8)
FIELD(vma, inode, 24, 8)
FIELD(vma, is_executable, 32, 1)
FIELD(vma, is_vdso, 33, 1)

STRUCT(time, 16)
FIELD(time, seconds, 0, 8)
FIELD(time, nanoseconds, 8, 4)
