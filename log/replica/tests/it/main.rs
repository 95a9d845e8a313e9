//! Groups on simulated disks, clocks and links. Every test replays exactly.

mod cluster;
mod executor;
mod world;

mod catch_up;
mod credit;
mod damage;
mod disk_faults;
mod elections;
mod fault_run;
mod membership;
mod packets;
mod release;
mod replication;
mod sleep;
