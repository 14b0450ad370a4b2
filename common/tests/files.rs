//! Users' data and model files, whole and damaged.

use std::io::Write;
use std::path::Path;

use flate2::{Compression, write::GzEncoder};
use lockstep_common::data::idx::{Split, read, read_folder};
use lockstep_common::{Data, Dataset, Job, Model, Purpose, Random, Recipe};

fn idx(sizes: &[u32], body: &[u8]) -> Vec<u8> {
    let header = [0, 0, 8, sizes.len() as u8].into_iter();
    header
        .chain(sizes.iter().flat_map(|size| size.to_be_bytes()))
        .chain(body.iter().copied())
        .collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn images() -> Vec<u8> {
    idx(&[2, 1, 3], &[1, 2, 3, 4, 5, 6])
}

fn labels() -> Vec<u8> {
    idx(&[2], &[0, 1])
}

fn write(path: &Path, bytes: &[u8]) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, bytes).unwrap();
}

#[test]
fn idx_folders_are_read_as_people_have_them() {
    let clean = read(("", &images()[..]), ("", &labels()[..])).unwrap();
    assert_eq!((clean.image(1), clean.labels()), (&[4, 5, 6][..], &[0, 1][..]));
    for (image_name, label_name, is_gzipped) in [
        ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz", true),
        ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz", false),
        ("Train-Images.idx3-ubyte", "Train-Labels.idx1-ubyte", false),
        ("MNIST/raw/train-images-idx3-ubyte", "MNIST/raw/train-labels-idx1-ubyte", false),
        ("emnist-digits-train-images-idx3-ubyte", "emnist-digits-train-labels-idx1-ubyte", true),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in [(image_name, images()), (label_name, labels())] {
            write(&folder.path().join(name), &if is_gzipped { gzip(&bytes) } else { bytes });
        }
        write(&folder.path().join("._train-images-idx3-ubyte"), b"what macOS adds to a zip");
        assert_eq!(read_folder(folder.path(), Split::Train).unwrap(), clean, "{image_name}");
    }
}

#[test]
fn a_bad_idx_file_gets_its_cause_named() {
    let packed = gzip(&images());
    for (images, labels, cause) in [
        (Vec::new(), labels(), "ends inside its header"),
        (b"<!DOCTYPE html>".to_vec(), labels(), "a web page"),
        (b"label,pixel0".to_vec(), labels(), "not an IDX file"),
        (labels(), images(), "expected grey images"),
        (images()[..20].to_vec(), labels(), "cut off"),
        (packed[..packed.len() - 4].to_vec(), labels(), "cut off"),
        ([images(), vec![0]].concat(), labels(), "holds more than"),
        (images(), idx(&[3], &[0, 1, 0]), "has 3 labels"),
        (idx(&[0, 1, 3], &[]), idx(&[0], &[]), "no data"),
        (idx(&[u32::MAX; 3], &[]), idx(&[u32::MAX], &[]), "past the limit"),
        ([&[0, 0, 0x0d], &images()[3..]].concat(), labels(), "unsigned bytes"),
    ] {
        let error = read(("the-images", &images[..]), ("the-labels", &labels[..])).unwrap_err();
        let error = format!("{error:#}");
        assert!(error.contains(cause) && error.contains("the-images"), "{cause}: {error}");
    }
}

fn model() -> Model {
    let data = Data { train: Dataset::synthetic(9, 1), test: Dataset::synthetic(9, 2) };
    let job = Job::new(
        Recipe::parse("hidden = [4]\nactivation = 'tanh'\npixel_range = [-1, 0.3]", &[]).unwrap(),
        data,
        None,
    )
    .unwrap();
    job.model(&job.first_state())
}

#[test]
fn a_model_file_has_the_documented_tensors_and_loads_back() {
    let file = tempfile::NamedTempFile::new().unwrap();
    model().save(file.path()).unwrap();
    assert_eq!(Model::load(file.path()).unwrap(), model());
    let bytes = std::fs::read(file.path()).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let shape = |name| tensors.tensor(name).unwrap().shape().to_vec();
    assert_eq!([shape("layers.0.weight"), shape("layers.1.bias")], [vec![4, 35], vec![3]]);
}

#[test]
fn damage_never_panics_and_a_cut_never_passes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    model().save(file.path()).unwrap();
    let saved = std::fs::read(file.path()).unwrap();
    let mut random = Random::new(0, Purpose::Testing, 0, 0);
    let load_model = |bytes: &[u8]| {
        std::fs::write(file.path(), bytes).unwrap();
        Model::load(file.path()).is_ok()
    };
    let load_images = |bytes: &[u8]| read(("", bytes), ("", &labels()[..])).is_ok();
    type Reader<'a> = &'a dyn Fn(&[u8]) -> bool;
    let readers: [(Vec<u8>, Reader); 3] =
        [(saved, &load_model), (images(), &load_images), (gzip(&images()), &load_images)];
    for (whole, loads) in readers {
        assert!(loads(&whole));
        for _ in 0..500 {
            let place = random.below(whole.len().min(500) as u64) as usize;
            assert!(!loads(&whole[..place]));
            let mut damaged = whole.clone();
            damaged[place] = random.below(256) as u8;
            loads(&damaged);
        }
    }
}
