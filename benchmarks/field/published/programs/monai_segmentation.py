"""MONAI's SupervisedTrainer, on patches of compressed NIfTI volumes."""

import exam
import nibabel
import numpy as np
import torch
from monai import data, engines, losses, networks, transforms, utils

FRAMES = {  # model-labelled
    "title": "training",
    "loop": ["engine/engine.py:_run_once_on_dataset_as_gen"],
    "step": ["engines/trainer.py:_compute_pred_loss"],
    "loading": ["data/dataloader.py:__next__", "engines/utils.py:default_prepare_batch"],
}


def write(folder):
    for number in range(24):
        image, label = data.create_test_image_3d(
            80, 80, 80, noise_max=0.5, num_seg_classes=1, random_state=np.random.RandomState(number)
        )
        for name, volume in (("image", image), ("label", label)):
            nifti = nibabel.Nifti1Image(volume.astype(np.float32), np.eye(4))
            nibabel.save(nifti, folder / f"{name}{number}.nii.gz")


folder = exam.data("monai", write)
utils.set_determinism(0)
keys = ["image", "label"]
chain = transforms.Compose(
    [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.ScaleIntensityd("image"),
        transforms.RandCropByPosNegLabeld(keys, "label", (32, 32, 32), num_samples=2),
        transforms.RandRotate90d(keys, prob=0.5),
    ]
)
files = [{key: folder / f"{key}{number}.nii.gz" for key in keys} for number in range(24)]
model = networks.nets.UNet(3, 1, 1, channels=(4, 8, 16), strides=(2, 2))
engines.SupervisedTrainer(
    device=torch.device("cpu"),
    max_epochs=4,
    train_data_loader=data.DataLoader(data.Dataset(files, chain), batch_size=1, shuffle=True),
    network=model,
    optimizer=torch.optim.Adam(model.parameters()),
    loss_function=losses.DiceLoss(sigmoid=True),
).run()
exam.result(model.parameters())
