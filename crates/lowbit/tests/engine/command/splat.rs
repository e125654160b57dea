//! Tests `lowbit splat`, and the other commands that take a splat model.

use std::fs;

use serde_json::json;

use super::{CommandExt, build_command};
use crate::fixtures::{Tensor, Tensors, TestDirectory, get_fixture_path, read_directory_files, read_tensors};
use crate::support::{compute_max_difference, parse_ply_floats};

const MODEL_FIXTURE: &str = "splat/model";

fn get_case_path(name: &str) -> String {
    get_fixture_path(&format!("splat/cases/{name}"))
}

fn read_ply_floats(path: &str) -> Vec<f32> {
    parse_ply_floats(&fs::read(path).unwrap())
}

fn list_file_names(directory: &TestDirectory) -> Vec<String> {
    read_directory_files(directory.path()).into_keys().collect()
}

fn copy_model() -> TestDirectory {
    TestDirectory::from_fixture(MODEL_FIXTURE)
}

/// Copies the model, and applies `edit_tensors` to the checkpoint `file_stem`.
fn copy_model_with_edit(file_stem: &str, edit_tensors: impl FnOnce(&mut Tensors)) -> TestDirectory {
    let directory = copy_model();
    let file_name = format!("{file_stem}.safetensors");
    let mut tensors = read_tensors(directory.join(&file_name));
    edit_tensors(&mut tensors);
    directory.with_tensors(&file_name, &tensors)
}

#[track_caller]
fn assert_output_matches_reference(case_name: &str, model_path: &str, extra_arguments: &str) {
    let output_directory = TestDirectory::empty();
    let output_path = output_directory.join("object.ply");
    let noise_path = get_case_path(&format!("{case_name}.safetensors"));
    let arguments = format!("splat @ -o @ --model @ --noise @ --precise {extra_arguments}");
    build_command(&arguments, &[&get_case_path("input.png"), &output_path, model_path, &noise_path]).read_stdout();

    let expected = read_ply_floats(&get_case_path(&format!("{case_name}.ply")));
    assert!(compute_max_difference(&read_ply_floats(&output_path), &expected) < 2e-4);
    assert_eq!(list_file_names(&output_directory), ["object.ply", "object.preview.png"]);
}

#[test]
fn turbo_and_guided_pipelines_match_reference() {
    let model_path = get_fixture_path(MODEL_FIXTURE);
    assert_output_matches_reference("pipeline_turbo", &model_path, "--margin 1.7");
    assert_output_matches_reference("pipeline_guided", &model_path, "--variant TripoSplat --steps 4 --gaussians 1530");
}

#[test]
fn triposplat_layout_is_detected_and_can_be_quantized() {
    let model = copy_model_with_edit("denoiser", |tensors| drop(tensors.remove("pos_pe").unwrap()));
    let mut decoder_tensors = Tensors::new();
    for (prefix, file_name) in [("octree", "decoder.safetensors"), ("gs", "decoder_gs.safetensors")] {
        let tensors = read_tensors(model.join(file_name));
        decoder_tensors.extend(tensors.into_iter().map(|(name, tensor)| (format!("{prefix}.{name}"), tensor)));
    }
    let model = model
        .with_tensors("decoder.safetensors", &decoder_tensors)
        .without_file("decoder_gs.safetensors")
        .without_file("idol_turbo_lora.safetensors");
    assert_output_matches_reference("pipeline_guided", model.path(), "--steps 4");

    let quantized = TestDirectory::empty();
    assert_eq!(
        build_command("quantize @ -o @", &[model.path(), quantized.path()]).read_json()["variant"],
        "triposplat"
    );
}

#[test]
fn quantized_copy_matches_quantizing_at_load() {
    let model_path = get_fixture_path(MODEL_FIXTURE);
    let photo_path = get_fixture_path("splat/photos/rotated.jpg");
    let directory = TestDirectory::empty();
    let generate_ply = |model_path: &str, extra_arguments: &str| {
        let arguments = format!("splat @ -o @ --model @ --gaussians 64 --steps 1 --no-preview {extra_arguments}");
        build_command(&arguments, &[&photo_path, &directory.join("a.ply"), model_path]).read_stdout();
        directory.read_file("a.ply")
    };

    let mut model_sizes = vec![build_command("inspect @", &[&model_path]).read_json()["file_bytes"].as_u64().unwrap()];
    for format in ["int8", "nvfp4", "nf3"] {
        let quantized_path = directory.join(format);
        let report =
            build_command(&format!("quantize @ -o @ --format {format}"), &[&model_path, &quantized_path]).read_json();
        model_sizes.push(report["file_bytes"].as_u64().unwrap());

        let expected = generate_ply(&model_path, &format!("--variant idol --quant {format}"));
        assert!(generate_ply(&quantized_path, "--variant idol") == expected, "{format}");
        assert_eq!(generate_ply(&quantized_path, "").len(), generate_ply(&model_path, "").len());
        build_command("quantize @ -o @", &[&quantized_path, &directory.join("requantized")])
            .assert_fails_with("already quantized");
    }
    assert!(model_sizes.is_sorted_by(|larger, smaller| larger > smaller), "{model_sizes:?}");
}

#[test]
fn multiple_photos_are_written_to_output_directory() {
    let output_directory = TestDirectory::empty();
    let transparent_photo = get_case_path("input.png");
    let opaque_photo = get_fixture_path("splat/photos/cmyk.jpg");
    let paths = [&transparent_photo, &opaque_photo, output_directory.path(), &get_fixture_path(MODEL_FIXTURE)];
    let report = build_command("splat @ @ -o @ --model @ --gaussians 100 --format SPZ", &paths).read_json();

    assert_eq!(list_file_names(&output_directory), ["cmyk.preview.png", "cmyk.spz", "input.preview.png", "input.spz"]);
    let objects = &report["objects"];
    assert_eq!(objects[0]["gaussians"], 96);
    assert!(objects[0]["stage_seconds"]["matte"].is_null());
    assert!(objects[1]["stage_seconds"]["matte"].is_f64());
}

#[test]
fn bench_reports_token_count_of_each_layer() {
    let report = build_command("bench @ --repeat 1", &[&get_fixture_path(MODEL_FIXTURE)]).read_json();
    assert_eq!(report["denoiser_block"]["tokens"], 62);
    assert_eq!(report["dino_layer"]["tokens"], 21);
}

#[test]
fn invalid_arguments_are_rejected_before_model_is_opened() {
    let photo: &str = &get_case_path("input.png");
    let directory =
        TestDirectory::empty().with_file("text.jpg", "hello").with_file("b.preview.png", fs::read(photo).unwrap());
    let output: &str = &directory.join("a.ply");

    for (arguments, paths, expected_message) in [
        ("@ -o @", &[photo, &directory.join("missing/a.ply")][..], "no such directory"),
        ("@ -o @", &[photo, &directory.join("a.obj")], ".ply, .splat or .spz"),
        ("@ -o @ --format spz", &[photo, output], "does not match --format"),
        ("@ @ -o @", &[photo, photo, output], "several photos"),
        ("@ @ -o @", &[photo, photo, directory.path()], "would be written here"),
        ("@ -o @", &[&directory.join("b.preview.png"), &directory.join("b.ply")], "written over"),
        ("@ -o @", &[&directory.join("text.jpg"), output], "not a JPEG, PNG or WebP"),
        ("@ -o @ --steps 0", &[photo, output], "step count must be"),
        ("@ -o @ --gaussians 2000000", &[photo, output], "Gaussian count must be"),
        ("@ -o @ --margin nan", &[photo, output], "margin must be"),
        ("@ -o @ --quant hybrid", &[photo, output], "hybrid"),
        ("@ -o @ --model idle", &[photo, output], "idol-turbo, idol, triposplat or a model directory"),
    ] {
        build_command(&format!("splat {arguments}"), paths).assert_fails_with(expected_message);
    }

    // Valid arguments reach the download, which fails because the tests run offline.
    let stderr = String::from_utf8(build_command("splat @ -o @", &[photo, output]).output().unwrap().stderr).unwrap();
    assert!(stderr.contains("DINOv3 License") && stderr.contains("error: speridlabs/idol: "), "{stderr}");
    assert_eq!(list_file_names(&directory).len(), 2);
}

#[test]
fn invalid_model_or_input_file_error_names_the_problem() {
    let photo_path = get_fixture_path("splat/photos/grayscale.jpg");
    let noise_path = get_case_path("pipeline_turbo.safetensors");
    let directory = TestDirectory::empty().with_file("unrelated.ply.resume", "notes");
    let assert_splat_fails =
        |model: TestDirectory, extra_arguments: &str, output_name: &str, expected_message: &str| {
            let arguments = format!("splat @ -o @ --model @ --steps 1 --gaussians 32 {extra_arguments}");
            let paths = [&photo_path, &directory.join(output_name), model.path(), &noise_path];
            let output = build_command(&arguments, &paths).output().unwrap();
            let stderr = String::from_utf8(output.stderr).unwrap();
            assert_eq!(output.status.code(), Some(1), "{stderr}");
            assert!(stderr.lines().last().unwrap().contains(expected_message), "{stderr}");
        };

    assert_splat_fails(copy_model(), "", "unrelated.ply", "not a resume checkpoint");
    assert_splat_fails(copy_model(), "--noise @", "a.ply", "in.uniforms has the shape");

    let replace_tensor = |file_stem, name: &str, tensor| {
        copy_model_with_edit(file_stem, |tensors| drop(tensors.insert(name.into(), tensor)))
    };
    let truncated_denoiser = &copy_model().read_file("denoiser.safetensors")[..99_999];
    for (model, expected_message) in [
        (copy_model().without_file("dinov3.safetensors"), "dinov3.safetensors: this file is missing"),
        (copy_model().without_file("decoder_gs.safetensors"), "decoder_gs.safetensors: this file is missing"),
        (copy_model().with_file("denoiser.safetensors", truncated_denoiser), "truncated"),
        (copy_model().with_config(json!({ "image_size": 100 })), "image_size"),
        (
            copy_model_with_edit("dinov3", |tensors| drop(tensors.remove("layer.1.mlp.up_proj.bias"))),
            "up_proj.bias is missing",
        ),
        (replace_tensor("birefnet", "bb.norm0.bias", Tensor::from_floats(&[8], &[f32::NAN; 8])), "NaN"),
        (
            replace_tensor("flux2-vae", "quant_conv.weight", Tensor::from_floats(&[64, 2], &[0.0; 128])),
            "quant_conv.weight has the shape",
        ),
        (replace_tensor("birefnet", "decoder.conv_out1.0.bias", Tensor::from_floats(&[1], &[-1e4])), "no subject"),
    ] {
        assert_splat_fails(model, "", "a.ply", expected_message);
    }
    assert_eq!(directory.read_file("unrelated.ply.resume"), b"notes");
}
