/* Calls a test around each instruction that touches a page which the test has protected. */
#pragma once

/* `before` must open the page, or abort if the address is not in it. `after` may close it again. */
void trap_accesses(void (*before)(void *address), void (*after)(void));
