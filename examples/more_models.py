"""Two more targets, on which the figures compare `tune` with BEAM."""

from tinygrad import Context, Tensor, nn


def separable_convnet():
    """Depthwise and pointwise convolutions, as in MobileNet."""
    layers = [nn.Conv2d(3, 24, 3, stride=2, padding=1), Tensor.relu6]
    for width in (24, 48):
        layers += [nn.Conv2d(width, width, 3, padding=1, groups=width), Tensor.relu6, Tensor.contiguous]
        layers += [nn.Conv2d(width, 2 * width, 1), Tensor.relu6, Tensor.contiguous]
    images = Tensor.rand(2, 3, 96, 96)
    images.realize(*nn.state.get_parameters(layers))
    return lambda: images.sequential(layers)


def train_autoencoder():
    encoder, decoder = nn.Linear(784, 200), nn.Linear(200, 784)
    rows = Tensor.rand(96, 784)
    rows.realize(*(weights := nn.state.get_parameters([encoder, decoder])))
    optimizer = nn.optim.SGD(weights, lr=0.01)

    @Context(TRAINING=1)
    def step():
        optimizer.zero_grad()
        loss = (decoder(encoder(rows).tanh()) - rows).square().mean().backward()
        return loss.realize(*optimizer.schedule_step())

    return step
