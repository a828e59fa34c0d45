/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* The interface of /dev/sysprof-trace. docs/abi.md gives the rules. */
#ifndef SYSPROF_H
#define SYSPROF_H

#include <linux/types.h>

#define SYSPROF_DEVICE "/dev/sysprof-trace"

/* The classic interface. */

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

/* Configuring a session. */

#define SYSPROF_ABI_VERSION 1

#define SYSPROF_IOCTL_CONFIGURE 0xd501
#define SYSPROF_IOCTL_START 0xd502
#define SYSPROF_IOCTL_STOP 0xd503

#define SYSPROF_CONFIG_INHERIT 0x1
#define SYSPROF_CONFIG_ON_EXEC 0x2
#define SYSPROF_CONFIG_KERNEL 0x4
#define SYSPROF_CONFIG_CGROUP 0x8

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

/* One CPU's ring: a SysprofMmapArea, a SysprofRingControl, then payload bytes. */

#define SYSPROF_CONTROL_OFFSET 0x102000
#define SYSPROF_PAYLOAD_OFFSET 0x110000

#define SYSPROF_END_OF_CHAIN 0
#define SYSPROF_END_UNREADABLE 1
#define SYSPROF_END_NO_PROGRESS 2
#define SYSPROF_END_FULL 3
#define SYSPROF_END_NO_USER_STACK 4

#define SYSPROF_SAMPLE_IN_KERNEL 0x1
#define SYSPROF_SAMPLE_32_BIT 0x2
#define SYSPROF_SAMPLE_IN_FAULT 0x4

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

#endif
