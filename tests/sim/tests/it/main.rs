mod delivery;
mod engine;
mod history;
mod planted;
mod security;
mod seeds;
mod support;
mod world;
