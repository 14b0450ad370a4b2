//! What pictures of odd shapes and great sizes cost. There is one test, since it watches the memory
//! of its whole process.
#![cfg(target_os = "linux")]

use std::io::Cursor;

use image::imageops::FilterType;
use image::{DynamicImage, GrayImage, ImageFormat, Luma};
use lockstep_common::{Functions, Model, Network, Recipe, Shape};
use lockstep_formats::{picture, sheet};

const MIB: u64 = 1 << 20;

fn model(shape: Shape) -> Model {
    let functions = Functions::of(&Recipe::parse("", &[]).unwrap());
    let network = Network::new(shape, &[], 1, functions).unwrap();
    let centred_digits = shape == Shape::MNIST;
    Model { network, shape, classes: Vec::new(), centred_digits, parameters: Vec::new() }
}

fn png(picture: &GrayImage) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    picture.write_to(&mut bytes, ImageFormat::Png).unwrap();
    bytes.into_inner()
}

/// No turn or mirror image of it is the same.
fn gradient(width: u32, height: u32) -> GrayImage {
    GrayImage::from_fn(width, height, |x, y| Luma([(180 * x / width + 70 * y / height) as u8]))
}

fn status_bytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

#[track_caller]
fn within<T>(most_bytes: u64, work: impl FnOnce() -> T) -> T {
    // This resets the peak.
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = status_bytes("VmRSS");
    let result = work();
    let used = status_bytes("VmHWM").saturating_sub(before);
    assert!(used <= most_bytes, "it took {} MiB", used / MIB);
    result
}

#[test]
fn memory_depends_on_neither_the_shape_nor_the_number_of_pictures() {
    let (digits, other) = (model(Shape::MNIST), model(Shape::grey(64, 48)));
    let (tall, wide) = (model(Shape::grey(100_000, 1)), model(Shape::grey(1, 100_000)));

    for (width, height) in [(30_000_000, 1), (1, 2_000_000)] {
        let file = png(&GrayImage::new(width, height));
        for model in [&digits, &other] {
            let error = within(8 * MIB, || picture::prepare_bytes(&file, model)).unwrap_err();
            assert!(error.to_string().contains("past the limit of 1048576 a side"), "{error}");
        }
    }

    for (width, height) in [(1_000_000, 1), (1, 1_000_000)] {
        let file = png(&gradient(width, height));
        for model in [&other, &tall, &wide] {
            let image = within(48 * MIB, || picture::prepare_bytes(&file, model)).unwrap();
            assert_eq!(image.len(), model.shape.pixels());
            assert!(within(8 * MIB, || sheet::as_text(model.shape, &image)).lines().count() <= 40);
        }
        let file = png(&GrayImage::new(width, height));
        let error = within(16 * MIB, || picture::prepare_bytes(&file, &digits)).unwrap_err();
        assert!(error.to_string().contains("blank"), "{error}");
    }

    // An ordinary picture is resized exactly as the library does it, and a strip within rounding.
    for (width, height, rounding) in [(640, 480, 0), (2000, 30, 0), (20_000, 5, 1)] {
        let picture = gradient(width, height);
        let found = picture::prepare_bytes(&png(&picture), &other).unwrap();
        let plain = DynamicImage::from(picture).resize_exact(48, 64, FilterType::Triangle);
        assert!(found.iter().zip(plain.as_bytes()).all(|(a, b)| a.abs_diff(*b) <= rounding));
    }

    // Four threads, and a picture of 60 MB for each.
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, png(&GrayImage::new(7800, 7700))).unwrap();
    let dot = model(Shape::grey(1, 1));
    let prepare = || picture::prepare(file.path(), &dot).unwrap();
    within(100 * MIB, || {
        std::thread::scope(|scope| {
            for thread in [(); 4].map(|()| scope.spawn(prepare)) {
                assert_eq!(thread.join().unwrap(), [0]);
            }
        });
    });
}
