/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Layouts of the structs that both C and Rust declare: STRUCT(name, size) and FIELD(name, field,
 * offset, size). glue.c and layout.rs check them, so a mismatch on either side fails the build.
 */

STRUCT(task, 64)
FIELD(task, ip, 0, 8)
FIELD(task, sp, 8, 8)
FIELD(task, bp, 16, 8)
FIELD(task, bx, 24, 8)
FIELD(task, start_stack, 32, 8)
FIELD(task, thread_pointer, 40, 8)
FIELD(task, pid, 48, 4)
FIELD(task, tid, 52, 4)
FIELD(task, has_user_regs, 56, 1)
FIELD(task, has_uretprobes, 57, 1)
FIELD(task, is_64_bit, 58, 1)
FIELD(task, in_syscall, 59, 1)

STRUCT(return_instance, 16)
FIELD(return_instance, stack, 0, 8)
FIELD(return_instance, return_address, 8, 8)

STRUCT(overflow, 40)
FIELD(overflow, event, 0, 8)
FIELD(overflow, regs, 8, 8)
FIELD(overflow, period, 16, 8)
FIELD(overflow, address, 24, 8)
FIELD(overflow, in_kernel, 32, 1)
FIELD(overflow, throttled, 33, 1)
FIELD(overflow, is_idle, 34, 1)
FIELD(overflow, in_entry, 35, 1)
FIELD(overflow, in_guest, 36, 1)

STRUCT(callback, 8)
FIELD(callback, overflow, 0, 8)

STRUCT(counter_attr, 24)
FIELD(counter_attr, config, 0, 8)
FIELD(counter_attr, period, 8, 8)
FIELD(counter_attr, kind, 16, 4)
FIELD(counter_attr, is_frequency, 20, 1)
FIELD(counter_attr, inherit, 21, 1)
FIELD(counter_attr, on_exec, 22, 1)
FIELD(counter_attr, when_idle, 23, 1)

STRUCT(file_read, 56)
FIELD(file_read, inode, 0, 8)
FIELD(file_read, first_page, 8, 8)
FIELD(file_read, n_pages, 16, 8)
FIELD(file_read, file_bytes, 24, 8)
FIELD(file_read, device, 32, 8)
FIELD(file_read, ino, 40, 8)
FIELD(file_read, repeated, 48, 1)
FIELD(file_read, ends_at_cached, 49, 1)
FIELD(file_read, may_lock, 50, 1)

STRUCT(probe, 8)
FIELD(probe, file_read, 0, 8)

STRUCT(mm_state, 16)
FIELD(mm_state, id, 0, 8)
FIELD(mm_state, sequence, 8, 4)

STRUCT(vma, 40)
FIELD(vma, start, 0, 8)
FIELD(vma, end, 8, 8)
FIELD(vma, offset, 16, 8)
FIELD(vma, inode, 24, 8)
FIELD(vma, is_executable, 32, 1)
FIELD(vma, is_vdso, 33, 1)

STRUCT(time, 16)
FIELD(time, seconds, 0, 8)
FIELD(time, nanoseconds, 8, 4)
