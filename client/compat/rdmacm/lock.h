/* The library's one lock. A thread that holds it cannot be cancelled. */
#pragma once

void cm_lock(void);
void cm_unlock(void);

/* With the lock held: a wait lets go of it until some other thread has called the wake. */
void cm_wait(void);
void cm_wake(void);
