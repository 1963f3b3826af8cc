"""A small image classifier, as a target:

minigpt-bench profile --target examples/convnet.py:train
minigpt-bench run --target examples/convnet.py:infer --kernels unfused,fused --batch 8,32
"""

from tinygrad import Context, Tensor, nn

from bench import scope


class ConvNet:
    def __init__(self):
        self.conv1, self.conv2 = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 16, 3)
        self.head = nn.Linear(16 * 5 * 5, 10)
        Tensor.realize(*nn.state.get_parameters(self))

    def __call__(self, images):
        with scope("stem"):  # optional: the kernels of the other layers are named by module path
            x = self.conv1(images).relu().max_pool2d()
        x = self.conv2(x).relu().max_pool2d()
        return self.head(x.flatten(1))


def infer(batch=32):
    model, images = ConvNet(), Tensor.rand(batch, 1, 28, 28).realize()
    return lambda: model(images)


def train(batch=32):
    model, images = ConvNet(), Tensor.rand(batch, 1, 28, 28).realize()
    labels = Tensor.randint(batch, high=10).realize()
    optimizer = nn.optim.SGD(nn.state.get_parameters(model), lr=0.01)

    @Context(TRAINING=1)
    def step():
        optimizer.zero_grad()
        loss = model(images).sparse_categorical_crossentropy(labels).backward()
        return loss.realize(*optimizer.schedule_step())

    return step
