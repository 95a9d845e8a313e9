//! The real disk, clock and sockets, on glommio.
