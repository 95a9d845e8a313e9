mod support;
mod world;
