//! The dispatcher and the delivery stores together, with no sockets, disks or tasks.

mod behaviour;
mod blocks;
mod model;
mod rig;
mod silence;
mod stuck_keys;
mod turns;
