"""A job that runs out of memory on the simulator."""

# The script runs inside a server, so it leaves the error where Python does, and exits by hand.
JOB = """
    from support.full_card import limit_memory
    from whyidle.probe.exit_handlers import write_ending

    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()  # blame

    def build(width=32, depth=8):
        return nn.Sequential(*(Block(width, width) for _ in range(depth)))

    def train(net, optimizer, batch, steps=2, after=lambda output: None):
        for _ in range(steps):
            output = net(torch.randn(batch, 64, net[0].in_features).to("sim"))
            output.square().mean().backward()  # loss
            optimizer.step()
            optimizer.zero_grad()
            after(output)
            spend(200)

    def adam(net):
        class Adam(torch.optim.Adam):  # Less the decorators that import Dynamo.
            add_param_group = torch.optim.Optimizer.add_param_group.__wrapped__
            zero_grad = torch.optim.Optimizer.zero_grad.__wrapped__
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    if weight not in self.state:
                        self.state[weight] = {name: torch.zeros_like(weight) for name in "mv"}
        return Adam(net.parameters())

    def ends(action, is_caught=False):
        try:
            action()
        except RuntimeError as error:
            if not is_caught:
                sys.last_value = error
        write_ending(True)
"""
TRAIN = "net = build().to('sim'); ends(lambda: train(net, sgd(net), {batch}))"
