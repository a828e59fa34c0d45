# SPDX-License-Identifier: GPL-2.0

# In a kernel tree, Kconfig decides.
ifneq ($(KBUILD_EXTMOD),)
CONFIG_SYSPROF := m
CONFIG_SYSPROF_UNWIND ?= y
endif

# Without per-VMA locks there is no lockless way to ask what is mapped at an address.
ifeq ($(CONFIG_SYSPROF_UNWIND)$(CONFIG_PER_VMA_LOCK),yy)
ccflags-y += -DSYSPROF_UNWIND
rustflags-y += --cfg sysprof_unwind
endif

# For kmod/src/sys/compat.rs.
ifeq ($(VERSION),6)
rustflags-y += --cfg sysprof_linux_6
endif

obj-$(CONFIG_SYSPROF) += sysprof_module.o
sysprof_module-y := kmod/src/sysprof_main.o kmod/src/sys/glue.o
