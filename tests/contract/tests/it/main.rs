//! The kit, on each back end.

mod real {
    use std::rc::Rc;

    use weirline_contract::BackEnd;
    use weirline_io::{RealDisk, block_on, runtime};
    use weirline_store::{Capabilities, Disk};

    fn run(case: impl AsyncFnOnce(BackEnd)) {
        let directory = tempfile::tempdir().unwrap();
        block_on(async {
            let disk: Rc<dyn Disk> = Rc::new(RealDisk::new(None).unwrap());
            let boot = Box::new(move || disk.clone());
            case(BackEnd { runtime: runtime(), directory: directory.path().to_owned(), boot }).await;
        });
    }

    weirline_contract::cases!(run);

    #[test]
    fn file_system_in_memory_does_not_claim_to_be_durable() {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let found = block_on(async { RealDisk::new(None).unwrap().capabilities_at(directory.path()).await.unwrap() });
        assert_eq!(found, Capabilities { durable: false, direct: found.direct, ..Capabilities::ALL });
    }
}

mod simulated {
    use weirline_contract::BackEnd;
    use weirline_sim::World;
    use weirline_store::sim::SimDisk;

    /// The world lends its clock and its executor. The disk is the case's own.
    fn run(case: impl AsyncFnOnce(BackEnd) + 'static) {
        let (world, disk) = (World::builder(1).start(), SimDisk::new(1));
        let boot = Box::new(move || {
            disk.crash();
            disk.handle()
        });
        world.call(1, 0, async move |broker, _| {
            case(BackEnd { runtime: broker.runtime().clone(), directory: "/kit".into(), boot }).await;
        });
    }

    weirline_contract::cases!(run);
}
