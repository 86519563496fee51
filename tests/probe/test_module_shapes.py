"""FLOPs from the shapes at modules' boundaries equal those of the textbook formulas."""


def test_each_kind_of_layer(virtual):
    virtual("""
        from torch.nn.utils.rnn import pack_sequence
        from whyidle.probe.model.module_shapes import ModuleShapes

        shapes = None
        call = nn.Module._call_impl
        def told(self, *args, **kwargs):
            shapes.module_begins(self, args, kwargs)
            result = call(self, *args, **kwargs)
            shapes.module_ends(self, result)
            return result
        nn.Module._call_impl = told

        def flops(module, *args, **kwargs):
            global shapes
            shapes = ModuleShapes()
            module(*args, **kwargs)
            rows = shapes.finish(True)["module_flops"]
            return sum(row[5] for row in rows), sum(row[6] for row in rows)

        def check(found, forward, backward):
            assert found == (forward, backward), (found, forward, backward)

        x = torch.randn(3, 5, 8)
        first, second = 2 * 15 * 8 * 16, 2 * 15 * 16 * 8
        check(flops(model, x), first + second, first + 2 * second)
        model[3].requires_grad_(False)
        check(flops(model, x), first + second, first + second)
        check(flops(nn.Linear(8, 16), input=x), first, first)
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16))
        check(flops(normed, x), first, first)
        check(flops(nn.Bilinear(8, 8, 2), x, x), 2 * 15 * 128, 2 * 15 * 128)

        image = torch.randn(2, 4, 8, 8, requires_grad=True)
        strided = 2 * (2 * 6 * 4 * 4) * 2 * 9
        check(flops(nn.Conv2d(4, 6, 3, 2, 1, groups=2), image), strided, 2 * strided)
        transposed = 2 * image.numel() * 6 * 4
        check(flops(nn.ConvTranspose2d(4, 6, 2, 2), image), transposed, 2 * transposed)

        lstm = nn.LSTM(8, 6, 2, bidirectional=True)
        weights = sum(p.numel() for p in lstm.parameters() if p.ndim == 2)
        check(flops(lstm, x), 30 * weights, 60 * weights - 30 * 2 * 24 * 8)
        assert flops(nn.GRU(8, 6), pack_sequence([x[0], x[1, :2]]))[0] == 2 * 7 * 18 * 14
        assert flops(nn.LSTMCell(8, 6), x[0])[0] == 2 * 5 * 24 * 14

        memory = torch.randn(3, 7, 4)
        attention = nn.MultiheadAttention(8, 2, kdim=4, vdim=4, batch_first=True)
        projections = 2 * 2 * 15 * 64 + 2 * 2 * 21 * 32
        assert flops(attention, x, key=memory, value=memory)[0] == projections + 4 * 15 * 7 * 8

        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        whole = 4 * 2 * 15 * 64 + 4 * 15 * 5 * 8 + first + second
        assert flops(layer, x)[0] == whole
        with torch.no_grad():
            check(flops(layer.eval(), x), whole, 0)
            assert len(shapes.finish(True)["module_flops"]) == 2
            padded = torch.arange(5).expand(3, 5) >= 4
            encoder = nn.TransformerEncoder(layer, 1).eval()
            assert 0 < flops(encoder, x, src_key_padding_mask=padded)[0] < whole
    """)
