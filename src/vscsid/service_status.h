/* What systemd hears: that the daemon is ready, and the line that `systemctl status` shows. */
#pragma once

/* Without the control lock. Both do nothing unless systemd listens. */
void service_status_start(void);
void service_status_stop(void);
