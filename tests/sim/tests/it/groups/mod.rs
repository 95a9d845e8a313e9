mod assigned;
mod classic;
pub mod client;
mod keeping;
mod shares;
mod storm;
mod tenants;
