# SPDX-License-Identifier: GPL-2.0

# In a kernel tree, Kconfig decides.
ifneq ($(KBUILD_EXTMOD),)
CONFIG_SYSPROF := m
endif

obj-$(CONFIG_SYSPROF) += sysprof_module.o
sysprof_module-y := kmod/src/sysprof_main.o kmod/src/sys/glue.o
