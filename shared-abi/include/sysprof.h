/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The ABI of /dev/sysprof-trace, as specified in docs/abi.md. A session is one open of the device.
 * A trace is one sample in a ring, and its payload is its variable-length data, such as the stack
 * copy. Registers have their x86 names: on arm64, bp means x29 and bx means the link register.
 */
#ifndef SYSPROF_H
#define SYSPROF_H

#include <linux/types.h>

#define SYSPROF_DEVICE "/dev/sysprof-trace"

/* The classic (sysprof 1.x) interface. */

#define SYSPROF_N_TRACES 256
#define SYSPROF_MAX_ADDRESSES 512
#define SYSPROF_KERNEL_MARKER 1

typedef struct SysprofStackTrace {
	__s32 pid;
	__s32 truncated;
	__s32 n_addresses;
	__u32 padding;
	__u64 addresses[SYSPROF_MAX_ADDRESSES];
} SysprofStackTrace;

typedef struct SysprofMmapArea {
	__u32 head;
	__u32 padding;
	SysprofStackTrace traces[SYSPROF_N_TRACES];
} SysprofMmapArea;

/* Session configuration. A file opened with O_EXCL starts no timer until it is configured. */

#define SYSPROF_ABI_VERSION 1

#define SYSPROF_IOCTL_CONFIGURE 0xd501
#define SYSPROF_IOCTL_START 0xd502
#define SYSPROF_IOCTL_STOP 0xd503
#define SYSPROF_IOCTL_ADD_TABLE 0xd504
#define SYSPROF_IOCTL_DROP_TABLES 0xd505
#define SYSPROF_IOCTL_SET_PYTHON 0xd506

#define SYSPROF_CONFIG_INHERIT 0x1
#define SYSPROF_CONFIG_ON_EXEC 0x2
#define SYSPROF_CONFIG_KERNEL 0x4
#define SYSPROF_CONFIG_CGROUP 0x8
#define SYSPROF_CONFIG_CPU_CLOCKS 0x10
#define SYSPROF_CONFIG_INTERRUPTS 0x20
#define SYSPROF_CONFIG_SWITCH_STACKS 0x40
#define SYSPROF_CONFIG_REGISTERS 0x80
#define SYSPROF_CONFIG_LATE_RINGS 0x100
#define SYSPROF_CONFIG_UNWIND 0x200
#define SYSPROF_CONFIG_COMPARE 0x400
#define SYSPROF_CONFIG_PYTHON 0x800

#define SYSPROF_KIND_HARDWARE 0
#define SYSPROF_KIND_SOFTWARE 1
#define SYSPROF_KIND_HW_CACHE 3
#define SYSPROF_KIND_RAW 4
#define SYSPROF_KIND_FILE_READ 0x100

#define SYSPROF_EVENT_FREQUENCY 0x1

#define SYSPROF_MAX_EVENTS 8
#define SYSPROF_MAX_THREADS 32768
#define SYSPROF_MAX_CPU_MASK_BYTES 1024
#define SYSPROF_MAX_STACK_BYTES 262144
#define SYSPROF_MAX_RATE 25000
#define SYSPROF_MAX_TOTAL_RATE 50000
#define SYSPROF_MAX_SESSIONS 32
#define SYSPROF_MAX_CONFIG_BYTES 4096
#define SYSPROF_MAX_PAYLOAD_BYTES 67108864
#define SYSPROF_DEFAULT_TABLE_BYTES 67108864

typedef struct SysprofEvent {
	__u32 kind;
	__u32 flags;
	__u64 config;
	__u64 period;
} SysprofEvent;

typedef struct SysprofConfig {
	__u32 size;
	__u32 version;
	__u32 flags;
	__u32 stack_bytes;
	__u32 n_events;
	__u32 n_threads;
	__u32 cpu_mask_bytes;
	__s32 cgroup_fd;
	__u64 threads;
	__u64 cpu_mask;
	SysprofEvent events[SYSPROF_MAX_EVENTS];
	__u64 ring_bytes;
	__u32 n_cpus;
	__u32 padding;
} SysprofConfig;

typedef struct SysprofExtendedConfig {
	SysprofConfig base;
	__u32 payload_bytes;
	__u32 table_bytes;
} SysprofExtendedConfig;

/* One CPU's ring: a SysprofMmapArea, a SysprofRingControl, then payload bytes. */

#define SYSPROF_CONTROL_OFFSET 0x102000
#define SYSPROF_PAYLOAD_OFFSET 0x110000

/* Why the frame-pointer walk ended. FULL: the trace is full, so the stack is truncated. */
#define SYSPROF_END_OF_CHAIN 0
#define SYSPROF_END_UNREADABLE 1
#define SYSPROF_END_NO_PROGRESS 2
#define SYSPROF_END_FULL 3
#define SYSPROF_END_NO_USER_STACK 4

#define SYSPROF_SAMPLE_IN_KERNEL 0x1
#define SYSPROF_SAMPLE_32_BIT 0x2
#define SYSPROF_SAMPLE_IN_FAULT 0x4
#define SYSPROF_SAMPLE_REGISTERS 0x8
#define SYSPROF_SAMPLE_PYTHON 0x10
#define SYSPROF_SAMPLE_IN_GUEST 0x20

#if defined(__aarch64__) || defined(__arm__)
#define SYSPROF_N_REGISTERS 33
#else
#define SYSPROF_N_REGISTERS 17
#endif
#define SYSPROF_CONTROL_N_RINGS 0

typedef struct SysprofSample {
	__u64 sequence;
	__u64 time;
	__u32 tid;
	__u16 event;
	__u16 n_kernel;
	__u32 stack_bytes;
	__u16 name_bytes;
	__u8 end;
	__u8 flags;
	__u64 payload;
	__u64 weight;
	__u64 sp;
	__u64 bp;
	__u64 bx;
	__u64 data_address;
	__u64 device;
	__u64 inode;
	__u64 reserved[4];
} SysprofSample;

typedef struct SysprofRingControl {
	__u64 produced;
	__u64 payload_reserved;
	__u64 nested;
	__u64 throttled;
	__u64 reserved[12];
	SysprofSample samples[SYSPROF_N_TRACES];
} SysprofRingControl;

/* In-kernel unwinding. A SysprofUnwind is stored in a sample's reserved words. */

/* Why unwinding ended. FULL: the stack is truncated. BUSY: the VMAs were being modified. */
#define SYSPROF_UNWIND_NONE 0
#define SYSPROF_UNWIND_OUTERMOST 1
#define SYSPROF_UNWIND_FULL 2
#define SYSPROF_UNWIND_NO_TABLE 3
#define SYSPROF_UNWIND_NO_RULE 4
#define SYSPROF_UNWIND_BUSY 5
#define SYSPROF_UNWIND_BROKEN 6

#define SYSPROF_FRAME_INTERRUPTED 0x8000000000000000ULL

typedef struct SysprofUnwind {
	__u16 n_unwound;
	__u8 end;
	__u8 padding;
	__u32 stack_gap;
	__u64 address;
} SysprofUnwind;

/* A table page is not a memory page: it holds the unwind rules for this many bytes of a file. */
#define SYSPROF_TABLE_PAGE_BYTES 65536
#define SYSPROF_MAX_TABLE_OFFSET 0x100000000ULL
#define SYSPROF_MAX_TABLE_FILES 4096
#define SYSPROF_TABLE_VDSO (-1)

/* The kinds of unwind rule. The LINK kinds are for arm64, whose calls use a link register. */
#define SYSPROF_RULE_STOP 0
#define SYSPROF_RULE_SP 1
#define SYSPROF_RULE_BP 2
#define SYSPROF_RULE_BX 3
#define SYSPROF_RULE_OUTERMOST 4
#define SYSPROF_RULE_PLT 5
#define SYSPROF_RULE_SIGNAL 6
#define SYSPROF_RULE_FRAME_POINTER 7
#define SYSPROF_RULE_RESTART 8
#define SYSPROF_RULE_LINK_SP 9
#define SYSPROF_RULE_LINK_BP 10
#define SYSPROF_RULE_LINK_SIGNAL 11
#define SYSPROF_RULE_LINK_GOROUTINE 12

/* A LINK_SP or LINK_BP row locates the saved link register in bp_slot (low byte) and bx_slot. */
#define SYSPROF_LINK_WORDS 0x3fff
#define SYSPROF_LINK_FROM_BASE 0x4000
#define SYSPROF_LINK_SAVES_BP 0x8000

#define SYSPROF_ROW(start, kind, offset, bp_slot, bx_slot) \
	((__u64)(offset) << 40 | (__u64)(start) << 24 | (bx_slot) << 16 | (bp_slot) << 8 | (kind))

typedef struct SysprofTablePage {
	__s32 fd;
	__u32 n_rows;
	__u64 rows;
	__u64 offset;
	__s64 ctime_seconds;
	__u32 ctime_nanoseconds;
	__u32 flags;
	__u64 table;
} SysprofTablePage;

typedef struct SysprofTableList {
	__u64 tables;
	__u32 n_tables;
	__u32 flags;
} SysprofTableList;

/* Python frames. A SysprofPythonPart is stored in a sample's last two reserved words. */

#define SYSPROF_MAX_PYTHON_PROCESSES 4096
#define SYSPROF_MAX_PYTHON_FRAMES 512
#define SYSPROF_MAX_PYTHON_BYTES 65536
#define SYSPROF_MIN_PYTHON_PAYLOAD_BYTES 262144
#define SYSPROF_MAX_PYTHON_OBJECT_BYTES 256
#define SYSPROF_PYTHON_DESCRIPTION_NS 0x40000000

#define SYSPROF_PYTHON_NONE 0
#define SYSPROF_PYTHON_FRAME_OBJECTS 1
#define SYSPROF_PYTHON_ENTRY_FLAG 2
#define SYSPROF_PYTHON_ENTRY_FRAME 3

#define SYSPROF_PYTHON_INDIRECT 0x1
#define SYSPROF_PYTHON_LONG_HEADER 0x100
#define SYSPROF_PYTHON_INTERNED_BYTE 0x200

#define SYSPROF_N_PYTHON_OFFSETS 24
#define SYSPROF_FIELD_FIRST_INTERPRETER 0
#define SYSPROF_FIELD_NEXT_INTERPRETER 1
#define SYSPROF_FIELD_FIRST_THREAD 2
#define SYSPROF_FIELD_NEXT_THREAD 3
#define SYSPROF_FIELD_THREAD_ID 4
#define SYSPROF_FIELD_THREAD_FRAME 5
#define SYSPROF_FIELD_CFRAME_FRAME 6
#define SYSPROF_FIELD_FRAME_PREVIOUS 7
#define SYSPROF_FIELD_FRAME_CODE 8
#define SYSPROF_FIELD_FRAME_INSTRUCTION 9
#define SYSPROF_FIELD_FRAME_MARK 10
#define SYSPROF_FIELD_CODE_NAME 11
#define SYSPROF_FIELD_CODE_FILE 12
#define SYSPROF_FIELD_CODE_LINES 13
#define SYSPROF_FIELD_CODE_FIRST_LINE 14
#define SYSPROF_FIELD_CODE_INSTRUCTIONS 15
#define SYSPROF_FIELD_ASCII_TEXT 16
#define SYSPROF_FIELD_WIDE_TEXT 17
#define SYSPROF_FIELD_THREAD_BASE_FRAME 18
#define SYSPROF_FIELD_CODE_COPIES 19
#define SYSPROF_FIELD_FRAME_COPY_INDEX 20

typedef struct SysprofPython {
	__u32 pid;
	__u32 style;
	__u32 flags;
	__u32 padding;
	__u64 runtime;
	__u64 code_type;
	__u64 salt;
	__u16 offsets[SYSPROF_N_PYTHON_OFFSETS];
} SysprofPython;

/* WHOLE: the stack is complete. FULL: the frame list is full, so the stack is truncated. */
#define SYSPROF_PYTHON_END_WHOLE 0
#define SYSPROF_PYTHON_END_FULL 1
#define SYSPROF_PYTHON_END_BROKEN 2

#define SYSPROF_PYTHON_IS_ENTRY 0x100000000ULL
#define SYSPROF_PYTHON_NO_CODE 0x200000000ULL

typedef struct SysprofPythonPart {
	__u64 payload;
	__u32 description_bytes;
	__u16 n_frames;
	__u8 end;
	__u8 padding;
} SysprofPythonPart;

typedef struct SysprofPythonCode {
	__u64 key;
	__u32 first_line;
	__u16 style;
	__u8 name_width;
	__u8 file_width;
	__u16 name_bytes;
	__u16 file_bytes;
	__u32 line_bytes;
} SysprofPythonCode;

#endif
