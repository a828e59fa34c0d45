// SPDX-License-Identifier: GPL-2.0
/* Glue for compat.rs: the module parameter and synchronize_rcu(). */

#undef MODULE_PARAM_PREFIX
#ifdef MODULE
#define MODULE_PARAM_PREFIX
#else
#define MODULE_PARAM_PREFIX "sysprof."
#endif

static unsigned int rate = 200;
module_param(rate, uint, 0444);
MODULE_PARM_DESC(rate, "Samples per second on each CPU in a classic (sysprof 1.x) session");

unsigned int sysprof_rate_parameter(void) { return rate; }
void sysprof_synchronize_rcu(void) { synchronize_rcu(); }
