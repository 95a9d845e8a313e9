//! A directory as an object store.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;

use bytes::Bytes;
use weirline_archive::{Listing, ObjectStore};
use weirline_io::RealStore;

use crate::on_core;

#[test]
fn directory_keeps_private_objects_and_shows_what_an_interrupted_write_left() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().join("not yet/made");
    let store = RealStore::open(&format!("file://{}/", root.display()), &BTreeMap::new()).unwrap();
    on_core(async {
        assert_eq!(store.list("").await.unwrap(), Listing::default());
        store.put("a/b/one", Bytes::from_static(b"0123456789")).await.unwrap();
        assert_eq!(root.join("a/b/one").metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(store.get("a/b/one", Some(7..99)).await.unwrap(), "789");
        assert_eq!(store.get("a/b/two", None).await.unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(store.delete("a/../../other").await.unwrap_err().kind(), ErrorKind::InvalidInput);

        std::fs::write(root.join("a/b/two#1"), "01").unwrap();
        let (objects, unfinished) = (vec![("one".to_owned(), 10)], vec!["two#1".to_owned()]);
        assert_eq!(store.list("a/b").await.unwrap(), Listing { objects, folders: Vec::new(), unfinished });
        assert_eq!(store.list("a").await.unwrap().folders, ["b"]);
        for name in ["a/b/one", "a/b/two#1", "a/b/never"] {
            store.delete(name).await.unwrap();
        }
    });
    assert_eq!(root.read_dir().unwrap().count(), 0);
}

#[test]
fn url_of_another_kind_is_refused() {
    for url in ["/srv/archive", "file://srv/archive", "gs://bucket", "s3:///prefix", "s3://key:secret@bucket"] {
        let error = RealStore::open(url, &BTreeMap::new()).err().unwrap().to_string();
        assert_eq!(error, "it is neither file:///directory nor s3://bucket/prefix", "{url}");
    }
}
