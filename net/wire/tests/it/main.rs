//! The codec, against generated frames and against its specification.

mod frames;
mod generate;
mod specification;
